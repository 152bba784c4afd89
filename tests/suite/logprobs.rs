//! Log-probabilities, and streams with every setting on.

use candle_core::{Device, Result, Tensor};
use candle_decode::sampler::{Sample, Sampler};

use crate::support::data::{tensor, values};
use crate::support::ranking::{Ranked, SHAPES, shaped_row};
use crate::support::sampling::{all, plain};
use crate::support::{FLOATS, on_every_target, on_the_cpu};

/// A tile's 255 other tokens are each rounded by up to 2⁻²⁴ of its best, and the result to f32.
fn assert_logprob(found: f32, expected: f64) {
    assert!(
        (f64::from(found) - expected).abs() <= 1.6e-5 + 1e-7 * expected.abs(),
        "{found} for {expected}"
    );
}

#[test]
fn they_are_those_of_the_unprocessed_row_with_the_same_bits_everywhere() {
    on_every_target(|device| {
        // The largest has more tiles than a warp has lanes.
        for (case, vocabulary) in [1, 33, 257, 9000].into_iter().enumerate() {
            for shape in 0..SHAPES {
                let padded = [shaped_row(shape, vocabulary, case as u64), vec![50.0; 3]].concat();
                let row = tensor(&padded, padded.len(), FLOATS[(case + shape) % 3], &Device::Cpu)?;
                let raw = &values(&row)?[..vocabulary];
                let best = Ranked::new(raw, 1.0).tokens;
                let log_total = raw.iter().map(|logit| logit.exp()).sum::<f64>().ln();

                let real = || plain().vocabulary(vocabulary);
                let processed = real().temperature(0.5).top_k(9).logit_bias([(best[0], -30.0)]);
                let counts = [20, [0, 1, 5, 40][shape % 4]];
                let samples = |device: &Device| {
                    let settings =
                        [processed.clone().logprobs(counts[0]), real().logprobs(counts[1]), real()];
                    let samplers = settings.map(|params| Sampler::new(params, shape as u64));
                    let mut samplers = samplers.into_iter().collect::<Result<Vec<_>>>()?;
                    all(Sampler::sample_batch(
                        &mut samplers,
                        &row.to_device(device)?.broadcast_left(3)?,
                    ))
                };
                let found = samples(device)?;
                for (sample, count) in found.iter().zip(counts) {
                    assert_logprob(
                        sample.logprob().unwrap(),
                        raw[sample.token() as usize] - log_total,
                    );
                    let (tokens, logprobs): (Vec<_>, Vec<_>) =
                        sample.top_logprobs().iter().copied().unzip();
                    assert_eq!(
                        tokens,
                        best[..count.min(best.len())],
                        "shape {shape} of {vocabulary}"
                    );
                    for (token, logprob) in tokens.into_iter().zip(logprobs) {
                        assert_logprob(logprob, raw[token as usize] - log_total);
                    }
                }
                let unasked = (found[2].token(), found[2].logprob(), found[2].top_logprobs());
                assert_eq!(unasked, (found[1].token(), None, &[][..]));
                assert_eq!(found, on_the_cpu(samples)?);
            }
        }
        Ok(())
    });
}

#[test]
fn extreme_logits_have_logprobs_too() {
    on_every_target(|device| {
        let (infinity, greedy) = (f32::INFINITY, plain().temperature(0.0).logprobs(3));
        let logits = Tensor::new(
            &[[1., infinity, -infinity], [-infinity, 0., -1000.], [3e38, -3e38, -infinity]],
            device,
        )?;
        let mut samplers = vec![Sampler::new(greedy.banned_tokens([1]), 0)?; 3];
        let samples = all(Sampler::sample_batch(&mut samplers, &logits))?;
        assert_eq!(
            samples.iter().map(Sample::logprob).collect::<Vec<_>>(),
            [-infinity, -1000., 0.].map(Some)
        );
        assert_eq!(samples[0].top_logprobs(), [(1, 0.), (0, -infinity)]);
        assert_eq!(samples[1].top_logprobs(), [(1, 0.), (2, -1000.)]);
        assert_eq!(samples[2].top_logprobs(), [(0, 0.), (1, -infinity)]);
        Ok(())
    });
}

#[test]
fn processed_streams_are_the_same_everywhere() {
    // Integer arithmetic, so that nothing depends on a maths library or a generator.
    let hash = |i: u32| i.wrapping_mul(2_654_435_761);
    let logits: Vec<f32> = (0..7000).map(|i| (hash(i) >> 20) as f32 / 512.0 - 1.0).collect();
    let (mask, prompt) = (Vec::from_iter((1..220).map(hash)), Vec::from_iter((0..7000).step_by(3)));
    let params = plain()
        .repetition_penalty(1.03)
        .frequency_penalty(-1.9)
        .presence_penalty(0.3)
        .logit_bias([(1, 1.7)])
        .vocabulary(6990)
        .logprobs(1);
    on_every_target(|device| {
        let settings = [
            params.clone(),
            params.clone().temperature(0.7).top_k(40),
            params.clone().top_p(0.9).min_p(0.1),
        ];
        // Enough rows for several threads.
        let samplers =
            (0..6).map(|i| Ok(Sampler::new(settings[i % 3].clone(), 42)?.with_prompt(&prompt)));
        let mut samplers = samplers.collect::<Result<Vec<_>>>()?;
        let (logits, mut logprobs) =
            (Tensor::new(&logits[..], device)?.broadcast_left(6)?, Vec::new());
        for _ in 0..5 {
            let requests = samplers.iter_mut().map(|sampler| (sampler, Some(&mask[..])));
            logprobs.extend(all(Sampler::sample_batch_masked(requests, &logits))?[0].logprob());
        }
        let streams: Vec<_> = samplers.iter().map(Sampler::output).collect();
        let pinned = [
            [749, 6362, 3456, 1949, 194],
            [377, 4147, 4702, 4147, 4147],
            [2317, 6849, 5875, 4490, 5875],
        ];
        assert_eq!(streams, pinned.repeat(2));
        assert_eq!(logprobs, [-7.513869, -7.31465, -7.3693376, -10.386916, -7.5841813]);
        Ok(())
    });
}
