//! A program finds this crate's error types inside candle's error, and never has to read a message.

use std::backtrace::Backtrace;

use candle_core::{Context, DType, Device, Error, Result, Tensor};
use candle_decode::Refusal;
use candle_decode::kv_cache::{CacheConfig, CacheError, Capacity, KvCache, LayerShape};
use candle_decode::sampler::{RowFailure, Sampler, SamplingParams};
use candle_decode::scheduler::{Request, Scheduler, SchedulerConfig, SubmitError};

/// The error as it is, and under each of candle's wrappers.
fn wrapped(make: impl Fn() -> Error) -> [Error; 6] {
    let with_backtrace = |inner| Error::WithBacktrace {
        inner: Box::new(inner),
        backtrace: Box::new(Backtrace::disabled()),
    };
    let in_result = |error| Err::<(), _>(error).context("in layer 3").unwrap_err();
    [
        make(),
        make().context("in layer 3"),
        make().with_path("model.gguf"),
        with_backtrace(make()),
        in_result(make()),
        in_result(with_backtrace(make().context("in layer 3"))),
    ]
}

fn cache() -> Result<KvCache> {
    let config = CacheConfig::new([LayerShape::new(1, 8)], DType::F32, Capacity::tokens(32));
    KvCache::new(&config, &Device::Cpu)
}

#[test]
fn a_refusal_has_its_four_parts() {
    let refuse = || Sampler::new(SamplingParams::default().top_p(1.5), 0).unwrap_err();
    assert_eq!(refuse().to_string(), "Sampler::new: `top_p` is 1.5, expected a value from 0 to 1");
    assert!(std::error::Error::source(&refuse()).is_none(), "a report would repeat the message");
    for error in wrapped(refuse) {
        let refusal = Refusal::of(&error).expect("a refusal");
        assert_eq!(
            [refusal.operator(), refusal.argument(), refusal.found(), refusal.expected()],
            ["Sampler::new", "top_p", "is 1.5", "a value from 0 to 1"]
        );
        assert_eq!(RowFailure::of(&error), None);
        assert!(CacheError::of(&error).is_none() && SubmitError::of(&error).is_none());
    }
}

#[test]
fn a_rows_failure_is_known_by_its_type_and_not_by_its_message() -> Result<()> {
    let sampler = Sampler::new(SamplingParams::default(), 0)?;
    for (logit, failure) in
        [(f32::NAN, RowFailure::NotANumber), (f32::NEG_INFINITY, RowFailure::NothingAllowed)]
    {
        let logits = Tensor::new(&[logit], &Device::Cpu)?;
        let fail = || sampler.clone().sample(&logits).unwrap_err();
        for error in wrapped(fail) {
            assert_eq!(RowFailure::of(&error), Some(failure));
            assert_eq!(Refusal::of(&error).map(Refusal::argument), Some("logits"));
        }
        let lookalike = Error::Msg(fail().to_string());
        assert!(RowFailure::of(&lookalike).is_none() && Refusal::of(&lookalike).is_none());
    }
    Ok(())
}

#[test]
fn a_full_cache_survives_the_question_mark() {
    let overfill = || {
        let mut cache = cache()?;
        let sequence = cache.add_sequence()?;
        cache.begin_step(&[(sequence, 33)])?.commit()
    };
    assert!(overfill().unwrap_err().to_string().ends_with("needed 2, free 1"));
    for error in wrapped(|| overfill().unwrap_err()) {
        let found = CacheError::of(&error);
        assert!(matches!(found, Some(CacheError::Full { needed_pages: 2, free_pages: 1, .. })));
    }
}

#[test]
fn a_refused_request_survives_the_question_mark() {
    let submit = |prompt: &[u32]| -> Result<_> {
        Ok(Scheduler::new(cache()?, SchedulerConfig::new(4))?.submit(&Request::new(prompt))?)
    };
    for error in wrapped(|| submit(&[1; 33]).unwrap_err()) {
        let found = SubmitError::of(&error);
        assert!(matches!(found, Some(SubmitError::TooLong { tokens: 33, limit: 32, .. })));
    }
    for error in wrapped(|| submit(&[1, 4]).unwrap_err()) {
        assert!(matches!(SubmitError::of(&error), Some(SubmitError::Invalid(_))));
        assert_eq!(Refusal::of(&error).map(Refusal::argument), Some("prompt[1]"));
    }
}
