//! What a draft model needs of its sampler: the distribution that it draws from, and a way to follow the target.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::sampler::{Proposal, RowFailure, Sampler};

use crate::support::data::{normal, tensor, values};
use crate::support::ranking::{SHAPES, shaped_row};
use crate::support::sampling::{Processors, chi_square, plain};
use crate::support::{FLOATS, assert_refused, on_every_device, on_every_target, on_the_cpu};

const TEMPERATURE: f32 = 0.8;

/// The distribution after top-k, top-p and min-p, by sorting.
fn filtered(logits: &[f64], (top_k, top_p, min_p): (usize, f32, f32)) -> Vec<f64> {
    let mut ranked = Vec::from_iter(0..logits.len());
    ranked.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).expect("no NaN"));
    ranked.truncate(top_k);
    let odds = |token: usize| ((logits[token] - logits[ranked[0]]) / f64::from(TEMPERATURE)).exp();
    let goal = f64::from(top_p) * ranked.iter().map(|&token| odds(token)).sum::<f64>();
    let (mut kept, mut mass) = (vec![0.0; logits.len()], 0.0);
    for &token in &ranked {
        if mass >= goal || odds(token) < f64::from(min_p) {
            break;
        }
        kept[token] = odds(token);
        mass += odds(token);
    }
    kept.into_iter().map(|odds| odds / mass).collect()
}

#[test]
fn probabilities_follow_every_setting_and_have_the_cpus_bits() {
    let all = usize::MAX;
    let filters =
        [(all, 1.0, 0.0), (7, 1.0, 0.0), (all, 0.713, 0.0), (all, 1.0, 0.11), (40, 0.913, 0.021)];
    let processed = Processors {
        repetition: Some(1.4),
        frequency: 0.3,
        bias: vec![(2, 1.5)],
        banned: vec![4],
        vocabulary: Some(30),
        prompt: vec![0, 3],
        ..Processors::default()
    };
    on_every_target(|device| {
        for case in 0..SHAPES * filters.len() {
            let (top_k, top_p, min_p) = filters[case % filters.len()];
            let width = [33, 1100, 5000][case % 3];
            let mut row = shaped_row(case % SHAPES, width, case as u64);
            row[1] = row[1].max(-2.0);
            let processors = if case % 4 == 3 { processed.clone() } else { Processors::default() };
            let params = plain().temperature(TEMPERATURE).top_p(top_p).min_p(min_p);
            let mut sampler =
                processors.sampler(params.top_k(if top_k == all { 0 } else { top_k }), 0)?;
            sampler.push(&[1, 1, 5])?;

            let logits = |device: &Device| tensor(&row, (1, width), FLOATS[case / 3 % 3], device);
            let found = sampler.probabilities(&logits(device)?)?;
            assert_eq!((found.dims(), found.dtype()), (&[1, width][..], DType::F32));
            let found = values(&found)?;
            let real = processors.apply(&values(&logits(device)?)?, &[1, 1, 5], None);
            let mut expected = filtered(&real, (top_k, top_p, min_p));
            expected.resize(width, 0.0);
            for (token, (found, expected)) in found.iter().zip(expected).enumerate() {
                let is_close = (found - expected).abs() <= 1e-5 * expected + 1e-11;
                assert!(is_close, "case {case}, token {token}: {found} for {expected}");
            }
            assert_eq!(found, on_the_cpu(|cpu| values(&sampler.probabilities(&logits(cpu)?)?))?);
            assert_eq!(sampler.output(), [1, 1, 5]);
        }
        Ok(())
    });
}

#[test]
fn a_greedy_request_and_an_infinite_logit_have_all_probability_on_their_token() {
    on_every_target(|device| {
        for (temperature, row) in [(0.0, [1., 3., 3., 2.]), (1.0, [1., f32::INFINITY, 3., 2.])] {
            let sampler = Sampler::new(plain().temperature(temperature), 0)?;
            let found = sampler.probabilities(&Tensor::new(&row, device)?)?;
            assert_eq!(found.to_vec1::<f32>()?, [0., 1., 0., 0.]);
        }
        Ok(())
    });
}

#[test]
fn pushed_tokens_count_as_drawn_ones() {
    on_every_device(|device| {
        let logits = normal(40, DType::F32, 1, device)?;
        let params = plain().frequency_penalty(1.0).repetition_penalty(1.2).vocabulary(39);
        let mut drawing = Sampler::new(params, 5)?.with_prompt(&[3]);
        let fresh = drawing.clone();
        for _ in 0..12 {
            let mut following = fresh.clone();
            following.push(drawing.output())?;
            assert_refused(following.push(&[1, 39]), &["Sampler::push", "tokens[1]", "39"]);
            assert_eq!(following.sample(&logits)?, drawing.sample(&logits)?);
            assert_eq!(following.output(), drawing.output());
        }
        Ok(())
    });
}

#[test]
fn a_program_can_tell_a_rows_failures_apart() {
    on_every_device(|device| {
        let cause = |error: Option<candle_core::Error>| RowFailure::of(&error.expect("a failure"));
        let mut sampler = Sampler::new(plain().banned_tokens([0]), 0)?;
        for (row, failure) in [
            ([1., f32::NAN], Some(RowFailure::NotANumber)),
            ([1., f32::NEG_INFINITY], Some(RowFailure::NothingAllowed)),
        ] {
            let logits = Tensor::new(&row, device)?;
            assert_eq!(cause(sampler.sample(&logits).err()), failure);
            assert_eq!(cause(sampler.probabilities(&logits).err()), failure);
        }
        let logits = Tensor::new(&[[0f32, 1.], [1., 0.]], device)?;
        let (chain, negative) = (DraftTree::chain(1), Tensor::new(&[[-1f32, 1.]], device)?);
        let verdict = sampler.verify(Proposal::new(&chain, &[1]).probabilities(&negative), &logits);
        assert_eq!(cause(verdict.err()), Some(RowFailure::BadProbabilities));
        assert_eq!(cause(sampler.probabilities(&logits).err()), None);
        Ok(())
    });
}

/// Pearson's statistic of the first token, when a draft model under top-p states these probabilities.
fn statistic_under_top_p(stated: impl Fn(&Sampler, &Tensor) -> Result<Tensor>) -> Result<f64> {
    let target = Tensor::new(&[[0.1f32, 0.5, 0.3, 0.1]; 2], &Device::Cpu)?.log()?;
    let draft = Tensor::new(&[[0.4f32, 0.3, 0.2, 0.1]], &Device::Cpu)?.log()?;
    let (chain, mut counts) = (DraftTree::chain(1), [0.0; 4]);
    for trial in 0..2000 {
        let mut drafter = Sampler::new(plain().top_p(0.65), 2 * trial)?;
        let mut sampler = drafter.fork(2 * trial + 1);
        let probabilities = stated(&drafter, &draft)?;
        let tokens = [drafter.sample(&draft)?];
        sampler.verify(Proposal::new(&chain, &tokens).probabilities(&probabilities), &target)?;
        counts[sampler.output()[0] as usize] += 1.0;
    }
    Ok(chi_square(&counts, &[0.0, 0.625, 0.375, 0.0]))
}

#[test]
fn a_draft_models_own_probabilities_keep_the_targets_distribution_and_its_softmax_does_not()
-> Result<()> {
    // With one degree of freedom, chance exceeds this once in 1,000 runs.
    const LIMIT: f64 = 10.83;
    on_the_cpu(|_| {
        assert!(statistic_under_top_p(Sampler::probabilities)? < LIMIT);
        assert!(statistic_under_top_p(|_, logits| logits.exp())? > 10.0 * LIMIT);
        Ok(())
    })
}
