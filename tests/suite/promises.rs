//! What every operator promises, whatever it computes.

use std::fmt::Debug;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor, Var};
use candle_decode::graph::{EagerReason, GraphRunner};
use candle_decode::kv_cache::{self, Draft, keep_accepted, scatter};
use candle_decode::sampler::{self, Draw, Sampler, random_sample};
use candle_decode::scheduler;
use candle_decode::{
    Rope, add_rms_norm, causal_softmax, causal_softmax_into, rms_norm, rms_norm_into, silu_mul,
};

use crate::support::allocator::allocated_bytes;
use crate::support::attention::spoiled_cache;
use crate::support::data::{Expected, normal};
use crate::support::rows::bits;
use crate::support::{FLOATS, assert_refused, on_every_device, on_every_target};

const DRAW: Draw = Draw { uniform: 0.5, top_p: 0.9, top_k: 5, temperature: 1.0 };

#[test]
fn public_types_cross_threads() {
    fn shareable<T: Send + Sync + Debug>() {}
    fn cloneable<T: Send + Sync + Debug + Clone>() {}
    shareable::<(kv_cache::KvCache, kv_cache::Step<'_>, kv_cache::CacheError)>();
    cloneable::<(kv_cache::CacheConfig, kv_cache::SequenceId, kv_cache::StepSequence, Draft<'_>)>();
    cloneable::<(Sampler, sampler::SamplingParams, sampler::Sample, Draw)>();
    cloneable::<(sampler::Proposal<'static>, sampler::Verdict)>();
    cloneable::<(candle_decode::nn::RmsNorm, candle_decode::InstructionSet)>();
    cloneable::<(kv_cache::LayerShape, kv_cache::Capacity, kv_cache::PrefixStats)>();
    cloneable::<(candle_decode::nn::QuantizedLinear, sampler::RowFailure, EagerReason)>();
    shareable::<(kv_cache::PrefixCache, kv_cache::SavedPage, candle_decode::Refusal)>();
    cloneable::<(
        candle_decode::nn::Attention,
        candle_decode::nn::Linear,
        Rope,
        candle_decode::DraftTree,
    )>();
}

/// A server gives its engine a thread, and sends requests and outputs through channels.
#[test]
fn a_servers_types_cross_threads() {
    fn owned<T: Send + Debug + 'static>() {}
    fn shared<T: Send + Sync + 'static>() {}
    fn borrowing<T: Send>() {}
    fn error<T: std::error::Error + Send + Sync + 'static>() {}
    owned::<GraphRunner<'static>>();
    borrowing::<scheduler::Batch<'_>>();
    shared::<(scheduler::Scheduler, scheduler::SchedulerConfig, scheduler::SchedulerStats)>();
    shared::<(scheduler::Request, scheduler::RequestId, scheduler::AnswerId)>();
    shared::<(scheduler::Output, scheduler::FinishReason, scheduler::BatchEntry)>();
    error::<scheduler::SubmitError>();
    error::<kv_cache::CacheError>();
    error::<candle_decode::Refusal>();
}

#[test]
fn a_row_has_the_same_bits_in_any_batch() {
    on_every_target(|device| {
        // Alone, a row stays on the calling thread. The batch is large enough to be split.
        for (dtype, columns) in FLOATS.into_iter().zip([1000, 1027, 4100]) {
            let (x, weight) =
                (normal((40, 1, columns), dtype, 1, device)?, normal(columns, dtype, 2, device)?);
            let (normed, weights) = (rms_norm(&x, &weight, 1e-5)?, causal_softmax(&x)?);
            let gated = silu_mul(&x, &x)?;
            for row in [0, 19, 20, 39] {
                assert_eq!(
                    bits(&rms_norm(&x.get(row)?, &weight, 1e-5)?)?,
                    bits(&normed.get(row)?)?
                );
                assert_eq!(bits(&silu_mul(&x.get(row)?, &x.get(row)?)?)?, bits(&gated.get(row)?)?);
                assert_eq!(bits(&causal_softmax(&x.get(row)?)?)?, bits(&weights.get(row)?)?);
            }
        }
        Ok(())
    });
}

#[test]
fn empty_batches_succeed() {
    on_every_device(|device| {
        let empty = |dims: &[usize]| {
            let whole = Tensor::zeros(
                dims.iter().map(|&dim| dim.max(1)).collect::<Vec<_>>(),
                DType::F32,
                device,
            )?;
            dims.iter().enumerate().try_fold(whole, |view, (axis, &dim)| view.narrow(axis, 0, dim))
        };
        for dims in [[0, 3, 4], [2, 0, 4], [2, 0, 0]] {
            let (x, weight) = (empty(&dims)?, empty(&dims[2..])?);
            assert_eq!(rms_norm(&x, &weight, 1e-5)?.dims(), dims);
            assert_eq!(causal_softmax(&x)?.dims(), dims);
            assert_eq!(add_rms_norm(&x, &x, &weight, 1e-5)?.0.dims(), dims);
            assert_eq!(silu_mul(&x, &x)?.dims(), dims);
            rms_norm_into(&x, &x, &weight, 1e-5)?;
            causal_softmax_into(&x, &x)?;
        }
        for [batch, heads, tokens] in [[0, 2, 1], [2, 0, 1], [2, 2, 0]] {
            let (cache, new) =
                (|| empty(&[batch, heads, 4, 8]), empty(&[batch, heads, tokens, 8])?);
            scatter(
                &cache()?,
                &cache()?,
                &new,
                &new,
                &Tensor::zeros(batch, DType::U32, &Device::Cpu)?,
            )?;
            let drafts = vec![Draft { length: 2, drafted: 2, accepted: &[1] }; batch];
            keep_accepted(&[empty(&[batch, 2, heads, 4, 8])?], &drafts)?;
            keep_accepted(&[], &drafts)?;
        }
        let tokens = random_sample(&empty(&[0, 9])?, &[])?;
        assert_eq!((tokens.dims(), tokens.dtype()), (&[0][..], DType::U32));
        assert!(Sampler::sample_batch([], &empty(&[0, 9])?)?.is_empty());
        Ok(())
    });
}

#[test]
fn gradients_are_errors_and_never_zero() {
    on_every_device(|device| {
        let plain = |seed| normal((1, 2, 2, 2), DType::F32, seed, device);
        let (x, weight) = (plain(1)?, normal(2, DType::F32, 2, device)?);
        let (tracked, tracked_weight) = (Var::from_tensor(&x)?, Var::from_tensor(&weight)?);
        assert_refused(rms_norm(&tracked, &weight, 1e-5)?.backward(), &["rms_norm"]);
        assert_refused(rms_norm(&x, &tracked_weight, 1e-5)?.backward(), &["rms_norm"]);
        assert_refused(causal_softmax(&tracked)?.backward(), &["causal_softmax"]);
        assert_refused(add_rms_norm(&x, &tracked, &weight, 1e-5)?.1.backward(), &["add_rms_norm"]);
        assert_refused(silu_mul(&x, &tracked)?.backward(), &["silu_mul"]);
        let (table, heads) = (weight.reshape((2, 1))?, tracked.squeeze(0)?);
        assert_refused(Rope::halves(&table, &table)?.apply(&heads, &[0, 1])?.backward(), &["rope"]);
        let mut cache = spoiled_cache([2, 2], DType::F32, kv_cache::Capacity::tokens(2), device)?;
        let id = cache.add_sequence()?;
        let attend = candle_decode::nn::Attention::new(0).forward(
            &heads,
            &heads,
            &heads,
            &mut cache.begin_step(&[(id, 2)])?,
        );
        assert_refused(attend?.backward(), &["attention"]);
        // Tokens are integers, for which candle has no gradients at all.
        let gradients = random_sample(&tracked_weight, &[DRAW])?.backward()?;
        assert!(gradients.get(&tracked_weight).is_none());

        let (before, past) = (Expected::unchanged(&tracked)?, Tensor::new(&[0u32], device)?);
        assert_refused(rms_norm_into(&tracked, &x, &weight, 1e-5), &["`out`", "gradients"]);
        assert_refused(causal_softmax_into(&tracked.t()?, &x), &["`out`", "gradients"]);
        assert_refused(scatter(&x, &tracked, &x, &x, &past), &["`v_cache`", "gradients"]);
        let draft = Draft { length: 2, drafted: 2, accepted: &[1] };
        assert_refused(
            keep_accepted(&[tracked.unsqueeze(4)?], &[draft]),
            &["layers[0]", "gradients"],
        );
        before.assert()?;

        let out = plain(3)?;
        rms_norm_into(&out, &tracked, &tracked_weight, 1e-5)?;
        assert_eq!(bits(&out)?, bits(&rms_norm(&x, &weight, 1e-5)?)?);
        Ok(())
    });
}

#[test]
fn impossible_tensors_are_errors() -> Result<()> {
    let weight = normal(4, DType::F32, 1, &Device::Cpu)?;
    let vast_and_empty = weight.narrow(0, 0, 0)?.broadcast_left((1 << 40, 1 << 40))?;
    assert_refused(rms_norm(&vast_and_empty, &weight.narrow(0, 0, 0)?, 1e-5), &["`x`", "elements"]);
    let no_heads =
        weight.reshape((1, 4, 1, 1))?.narrow(1, 0, 0)?.broadcast_as((1 << 60, 0, 1, 1))?;
    let past = Tensor::new(&[0i64], &Device::Cpu)?.broadcast_as(1 << 60)?;
    assert_refused(scatter(&no_heads, &no_heads, &no_heads, &no_heads, &past), &["`past_lengths`"]);
    let short = Tensor::from_storage(
        Storage::Cpu(CpuStorage::F32(vec![0.0; 7])),
        (2, 4),
        BackpropOp::none(),
        false,
    );
    assert_refused(rms_norm(&short, &weight, 1e-5), &["7 elements"]);
    assert_refused(causal_softmax_into(&short, &weight.broadcast_left(2)?), &["7 elements"]);
    assert_refused(
        rms_norm(&weight.broadcast_left(1 << 55)?, &weight, 1e-5),
        &["rms_norm", "cannot allocate"],
    );
    assert_refused(
        causal_softmax(&weight.broadcast_left((1 << 40, 1 << 40, 1))?),
        &["`x`", "elements"],
    );
    Ok(())
}

#[test]
fn writing_in_place_allocates_nothing_that_grows() -> Result<()> {
    let allocated = |slots: usize| -> Result<usize> {
        let layer = normal((2, 2, 2, slots, 4), DType::BF16, 1, &Device::Cpu)?;
        let (keys, values) =
            (layer.narrow(1, 0, 1)?.squeeze(1)?, layer.narrow(1, 1, 1)?.squeeze(1)?);
        let (new, past) = (keys.force_contiguous()?, Tensor::new(&[0u32, 0], &Device::Cpu)?);
        let (strided, weight) = (keys.t()?, normal(slots, DType::F32, 2, &Device::Cpu)?);
        let before = allocated_bytes();
        rms_norm_into(&strided, &strided, &weight, 1e-5)?;
        causal_softmax_into(&strided, &values.t()?)?;
        scatter(&keys, &values, &new, &new, &past)?;
        keep_accepted(
            &[layer],
            &[Draft { length: slots, drafted: slots, accepted: &[1, 0, 5] }; 2],
        )?;
        Ok(allocated_bytes() - before)
    };
    // The first large call starts the pool's threads.
    allocated(20_000)?;
    assert_eq!(allocated(20_000)?, allocated(8)?);
    Ok(())
}
