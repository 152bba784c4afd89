use candle_core::{DType, Device, Result, Tensor};
use candle_decode::sampler::{Sampler, SamplingParams};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::data::{normal, tensor, values};
use crate::support::ranking::{Ranked, SHAPES, shaped_row};
use crate::support::sampling::{chi_square, plain, uniform};
use crate::support::{FLOATS, assert_refused, on_every_device, on_every_target};

/// One token for each sampler, all from the same row.
fn tokens(samplers: &mut [Sampler], row: &Tensor) -> Result<Vec<u32>> {
    let logits = row.broadcast_left(samplers.len())?;
    Sampler::sample_batch(samplers, &logits)?
        .into_iter()
        .map(|sample| Ok(sample?.token()))
        .collect()
}

fn stream(params: SamplingParams, seed: u64, row: &Tensor, count: usize) -> Result<Vec<u32>> {
    let mut sampler = Sampler::new(params, seed)?;
    (0..count).map(|_| sampler.sample(row)).collect()
}

#[test]
fn agrees_with_sorting_on_every_shape_of_row() {
    on_every_target(|device| {
        let (mut rng, mut compared, mut total) = (SmallRng::seed_from_u64(3), 0, 0);
        for (case, vocabulary) in
            [1, 2, 31, 32, 33, 257, 1024, 1025, 5000, 20_011].into_iter().enumerate()
        {
            for shape in 0..SHAPES {
                let row = tensor(
                    &shaped_row(shape, vocabulary, case as u64),
                    vocabulary,
                    FLOATS[(case + shape) % 3],
                    device,
                )?;
                let temperature = *[0.05, 0.7, 1.0, 3.0].choose(&mut rng).unwrap();
                let ranked = Ranked::new(&values(&row)?, temperature);
                let (mut samplers, mut expected) = (Vec::new(), Vec::new());
                for top_k in [0, 0, 0, 0, 2, 7, 50, 700, vocabulary / 2, vocabulary] {
                    let top_p = *[0.213, 0.907, 0.9993, 1.0, 1.0].choose(&mut rng).unwrap();
                    let (min_p, seed) =
                        (*[0.0, 0.0, 0.003, 0.3].choose(&mut rng).unwrap(), rng.random());
                    let params =
                        plain().temperature(temperature).top_k(top_k).top_p(top_p).min_p(min_p);
                    samplers.push(Sampler::new(params, seed)?);
                    let top_k = Some(top_k).filter(|top_k| (1..vocabulary).contains(top_k));
                    expected.push(ranked.nucleus(top_k, top_p, min_p, uniform(seed, 0)));
                }
                for (index, token) in tokens(&mut samplers, &row)?.into_iter().enumerate() {
                    total += 1;
                    if let Some(expected) = expected[index] {
                        assert_eq!(
                            token, expected,
                            "{:?}, shape {shape} of {vocabulary}",
                            samplers[index]
                        );
                        compared += 1;
                    }
                }
            }
        }
        assert!(compared * 100 > total * 95, "{compared} of {total}");
        Ok(())
    });
}

#[test]
fn draws_follow_the_filtered_distribution() {
    // With at most 3 degrees of freedom, chance exceeds this once in 1,000 runs.
    const LIMIT: f64 = 16.27;
    let cases = [
        (plain(), [0.2, 0.4, 0.1, 0.3]),
        (plain().temperature(0.5), [0.04, 0.16, 0.01, 0.09]),
        (plain().top_k(3), [0.2, 0.4, 0.0, 0.3]),
        (plain().top_k(3).top_p(0.75), [0.0, 0.4, 0.0, 0.3]),
        (plain().top_p(0.75), [0.2, 0.4, 0.0, 0.3]),
        (plain().min_p(0.6), [0.0, 0.4, 0.0, 0.3]),
        (plain().top_p(0.95).min_p(0.3), [0.2, 0.4, 0.0, 0.3]),
    ];
    on_every_device(|device| {
        let row = Tensor::new(&[0.2, 0.4, 0.1, 0.3].map(f32::ln), device)?;
        for (params, weights) in &cases {
            let mut samplers = (0..100)
                .map(|seed| Sampler::new(params.clone(), seed))
                .collect::<Result<Vec<_>>>()?;
            let mut counts = [0.0; 4];
            // A GPU draws the CPU's very tokens, and an emulated one is slow.
            for _ in 0..if crate::support::on_the_host(device) { 200 } else { 10 } {
                tokens(&mut samplers, &row)?
                    .into_iter()
                    .for_each(|token| counts[token as usize] += 1.0);
            }
            assert!(chi_square(&counts, weights) < LIMIT, "{params:?}: {counts:?}");
            let skewed = [weights[0], weights[1] * 1.6, weights[2], weights[3]];
            assert!(chi_square(&counts, &skewed) > LIMIT, "{params:?}: {counts:?}");
        }
        Ok(())
    });
}

#[test]
fn streams_are_the_same_everywhere() {
    // Integer arithmetic, so that the row does not depend on a maths library or a generator.
    let logits: Vec<f32> =
        (0..6000u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 20) as f32 / 512.0).collect();
    on_every_target(|device| {
        let row = Tensor::new(&logits[..], device)?;
        let all = [
            plain(),
            plain().temperature(0.7).top_k(40).top_p(0.9),
            plain().top_p(0.95).min_p(0.01),
        ];
        let found = all
            .into_iter()
            .map(|params| stream(params, 42, &row, 6))
            .collect::<Result<Vec<_>>>()?;
        assert_eq!(
            found,
            [
                [597, 5446, 2964, 1652, 155, 5786],
                [3571, 5079, 144, 5545, 2584, 1885],
                [4757, 4378, 4964, 2715, 4325, 5284]
            ]
        );
        Ok(())
    });
}

#[test]
fn a_request_draws_the_same_in_any_batch() {
    on_every_target(|device| {
        let row = normal(3000, DType::BF16, 1, device)?;
        let requests = [
            (plain(), 1),
            (plain(), 2),
            (plain(), 1),
            (plain().top_p(0.8), 1),
            (plain().top_k(5), 3),
        ];
        let batch = requests
            .iter()
            .cycle()
            .take(15)
            .map(|(params, seed)| Sampler::new(params.clone(), *seed));
        let mut batch = batch.collect::<Result<Vec<_>>>()?;
        let steps = (0..4).map(|_| tokens(&mut batch, &row)).collect::<Result<Vec<_>>>()?;
        let streams: Vec<Vec<u32>> =
            (0..15).map(|request| steps.iter().map(|step| step[request]).collect()).collect();
        for (index, (params, seed)) in requests.into_iter().enumerate() {
            let alone = stream(params, seed, &row.unsqueeze(0)?, 4)?;
            assert!(streams[index..].iter().step_by(5).all(|stream| *stream == alone));
        }
        assert_eq!(streams[0], streams[2]);
        assert_ne!(streams[0], streams[1]);
        assert_eq!(batch[0].clone().sample(&row)?, batch[0].sample(&row)?);
        Ok(())
    });
}

#[test]
fn filters_at_their_edges() {
    on_every_target(|device| {
        let drawn = |params: SamplingParams, row: &[f32]| {
            let samplers = (0..100).map(|seed| Sampler::new(params.clone(), seed));
            let mut drawn =
                tokens(&mut samplers.collect::<Result<Vec<_>>>()?, &Tensor::new(row, device)?)?;
            drawn.sort_unstable();
            drawn.dedup();
            Ok::<_, candle_core::Error>(drawn)
        };
        let banned = f32::NEG_INFINITY;
        assert_eq!(drawn(plain().top_k(2), &[5., 3., 3., 3., 1.])?, [0, 1]);
        assert_eq!(drawn(plain().top_p(0.5), &[1., 1., 1., 1.])?, [0, 1]);
        assert_eq!(drawn(plain().top_p(1e-30), &[1., 2., 2.])?, [1]);
        assert_eq!(drawn(plain().min_p(1.0), &[1., 2., 2.])?, [1, 2]);
        assert_eq!(drawn(plain().temperature(0.0), &[banned, -9., banned])?, [1]);
        assert_eq!(drawn(plain().temperature(1e30), &[banned, -9., banned, 9.])?, [1, 3]);
        assert_eq!(drawn(plain().top_k(3), &[banned, 0., banned, 0.])?, [1, 3]);
        assert_eq!(drawn(plain(), &[9., f32::INFINITY, f32::INFINITY])?, [1]);
        let row = normal(50, DType::F32, 1, device)?;
        assert_eq!(
            stream(plain().top_k(1000), 1, &row, 20)?,
            stream(plain().top_k(50), 1, &row, 20)?
        );
        Ok(())
    });
}

#[test]
fn a_bad_row_fails_alone_and_keeps_its_stream() {
    on_every_target(|device| {
        let good = normal(40, DType::F32, 1, &Device::Cpu)?;
        let logits = Tensor::stack(&[&good, &(&good * f64::NAN)?, &good], 0)?.to_device(device)?;
        let expected = stream(plain().temperature(9.0), 5, &good, 2)?;
        let mut samplers = vec![Sampler::new(plain().temperature(9.0), 5)?; 3];
        let mut samples = Sampler::sample_batch(&mut samplers, &logits)?;
        assert_refused(samples.remove(1), &["Sampler::sample_batch", "`logits`", "NaN", "row 1"]);
        assert!(
            samples
                .into_iter()
                .all(|sample| sample.is_ok_and(|sample| sample.token() == expected[0]))
        );
        assert_refused(samplers[1].sample(&logits.get(1)?), &["Sampler::sample", "NaN"]);
        assert_refused(samplers[1].sample(&logits), &["`logits`", "[3, 40]"]);
        assert_eq!(
            tokens(&mut samplers, &logits.get(0)?)?,
            [expected[1], expected[0], expected[1]]
        );
        Ok(())
    });
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    for bad in [f32::NAN, -0.1, f32::INFINITY] {
        assert_refused(
            Sampler::new(plain().temperature(bad), 0),
            &["Sampler::new", "`temperature`", &format!("{bad:?}")],
        );
    }
    for bad in [f32::NAN, -0.1, 1.5] {
        assert_refused(Sampler::new(plain().top_p(bad), 0), &["`top_p`", "0 to 1"]);
        assert_refused(Sampler::new(plain().min_p(bad), 0), &["`min_p`", "0 to 1"]);
    }
}
