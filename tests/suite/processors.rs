//! Penalties, bias, bans, masks and padding, and the history behind them.

use candle_core::{DType, Result, Tensor};
use candle_decode::sampler::{Sample, Sampler, SamplingParams};
use rand::{SeedableRng, rngs::SmallRng};

use crate::support::data::{Expected, normal, normal_values, tensor, values};
use crate::support::ranking::Ranked;
use crate::support::sampling::{Processors, all, plain, random_mask, uniform};
use crate::support::views::View;
use crate::support::{FLOATS, assert_refused, for_all, on_every_device, on_every_target};

/// Each processor alone, then all together. `best` ranks the tokens, so that each has an effect.
fn each_and_all(best: &[u32], width: usize) -> Vec<(Processors, bool)> {
    let none = Processors::default;
    let vocabulary = *best[..3].iter().max().unwrap() as usize;
    let real: Vec<u32> =
        best.iter().copied().filter(|&token| (token as usize) < vocabulary).collect();
    let prompt = vec![real[0], real[3], real[0], width as u32 - 1, u32::MAX];
    let bias = vec![(real[0], -1.5), (real[1], 4.0), (real[4], 2.25)];
    let together = Processors {
        repetition: Some(1.7),
        frequency: 0.4,
        presence: -0.3,
        bias: bias.clone(),
        banned: vec![real[1]],
        vocabulary: Some(vocabulary),
        prompt: prompt.clone(),
    };
    vec![
        (Processors { repetition: Some(1.9), prompt: prompt.clone(), ..none() }, false),
        (Processors { frequency: 1.1, prompt: prompt.clone(), ..none() }, false),
        (Processors { presence: 2.0, prompt, ..none() }, false),
        (Processors { bias, ..none() }, false),
        (Processors { banned: best[..2].to_vec(), ..none() }, false),
        (Processors { vocabulary: Some(vocabulary), ..none() }, false),
        (none(), true),
        (together, true),
    ]
}

#[test]
fn each_processor_alone_and_all_together_agree_with_a_plain_reference() {
    on_every_target(|device| {
        let mut rng = SmallRng::seed_from_u64(1);
        let (mut changed, mut compared, mut total) = ([0; 8], 0, 0);
        for (case, width) in [31, 32, 33, 257, 1100].into_iter().enumerate() {
            // The repetition penalty treats the two signs differently.
            let row = (normal(width, DType::F32, case as u64, device)? - (case % 2 * 9) as f64)?;
            let row = row.to_dtype(FLOATS[case % 3])?;
            let (raw, untouched) = (values(&row)?, Expected::unchanged(&row)?);
            let unprocessed = Ranked::new(&raw, 0.75);
            let cases = each_and_all(&unprocessed.tokens, width);
            let filters = |index| [(None, 1.0), (Some(6), 1.0), (None, 0.8)][(case + index) % 3];
            let samplers = cases.iter().enumerate().map(|(index, (processors, _))| {
                let (top_k, top_p) = filters(index);
                processors.sampler(
                    plain().temperature(0.75).top_k(top_k.unwrap_or(0)).top_p(top_p),
                    index as u64,
                )
            });
            let mut samplers = samplers.collect::<Result<Vec<_>>>()?;
            for step in 0..6 {
                let mask = random_mask(width, &mut rng);
                let mask_of = |index: usize| cases[index].1.then_some(&mask[..]);
                let requests =
                    samplers.iter_mut().enumerate().map(|(index, s)| (s, mask_of(index)));
                let samples = all(Sampler::sample_batch_masked(requests, &row.broadcast_left(8)?))?;
                for (index, sample) in samples.into_iter().enumerate() {
                    let ((top_k, top_p), uniform) = (filters(index), uniform(index as u64, step));
                    let logits = cases[index].0.apply(
                        &raw,
                        &samplers[index].output()[..step],
                        mask_of(index),
                    );
                    let top_k = top_k.filter(|&top_k| top_k < logits.len());
                    total += 1;
                    if let Some(token) =
                        Ranked::new(&logits, 0.75).nucleus(top_k, top_p, 0.0, uniform)
                    {
                        assert_eq!(sample.token(), token, "step {step} of {:?}", samplers[index]);
                        compared += 1;
                        changed[index] += usize::from(
                            unprocessed.nucleus(top_k, top_p, 0.0, uniform) != Some(token),
                        );
                    }
                }
            }
            untouched.assert()?;
        }
        assert!(compared * 100 > total * 95, "{compared} of {total}");
        assert!(changed.iter().all(|&count| count >= 4), "{changed:?}");
        Ok(())
    });
}

#[test]
fn processors_apply_in_vllms_order() {
    on_every_target(|device| {
        let greedy = || plain().temperature(0.0);
        let drawn = |params: SamplingParams, row: [f32; 2], steps| {
            let (mut sampler, row) =
                (Sampler::new(params, 0)?.with_prompt(&[0]), Tensor::new(&row, device)?);
            (0..steps).map(|_| sampler.sample(&row)).collect::<Result<Vec<_>>>()
        };
        // (2 + 4) / 2 is 3, and 2 / 2 + 4 would be 5.
        assert_eq!(
            drawn(greedy().logit_bias([(0, 4.0)]).repetition_penalty(2.0), [2., 4.], 1)?,
            [1]
        );
        // 8 / 2 - 2 is 2, and (8 - 2) / 2 would be 3. The prompt is not counted at first.
        assert_eq!(
            drawn(greedy().repetition_penalty(2.0).frequency_penalty(2.0), [8., 2.5], 2)?,
            [0, 1]
        );
        assert_eq!(
            drawn(greedy().repetition_penalty(2.0).presence_penalty(2.0), [8., 2.5], 2)?,
            [0, 1]
        );
        let banned = greedy().banned_tokens([1]).logit_bias([(1, 100.0)]);
        assert_eq!(drawn(banned, [-1e30, f32::INFINITY], 1)?, [0]);
        Ok(())
    });
}

#[test]
fn a_request_that_cannot_be_served_fails_alone() {
    on_every_target(|device| {
        let mut rows = vec![normal_values(40, 2.0, 1); 9];
        // In the padding of one request, and under the mask of another.
        (rows[1][39], rows[2][0]) = (f32::NAN, f32::NAN);
        rows[8][7] = f32::INFINITY;
        let logits = tensor(&rows.concat(), (9, 40), DType::F32, device)?;
        let requests: [(_, Option<&[u32]>); 9] = [
            (plain().vocabulary(39), None),
            (plain().vocabulary(39), None),
            (plain().logprobs(1), Some(&[!1, !0])),
            (plain().logprobs(1), Some(&[0, !0 << 8])),
            (plain(), Some(&[!0])),
            (plain().vocabulary(41), None),
            (plain().logit_bias([(40, 1.0)]), None),
            (plain().temperature(0.0).banned_tokens(0..40), None),
            (plain().vocabulary(32), Some(&[1 << 31])),
        ];
        let samplers = requests.iter().map(|(params, _)| Sampler::new(params.clone(), 3));
        let mut samplers = samplers.collect::<Result<Vec<_>>>()?;
        let alone = Sampler::new(plain(), 3)?.sample(&logits.get(0)?.narrow(0, 0, 39)?)?;
        let batch = samplers.iter_mut().zip(requests.iter().map(|request| request.1));
        let mut samples = Sampler::sample_batch_masked(batch, &logits)?;
        let refusals: [&[&str]; 6] = [
            &["Sampler::sample_batch_masked", "NaN", "row 2"],
            &["`logits`", "masked", "row 3"],
            &["`mask`", "has 1 words", "at least 2"],
            &["`vocabulary`", "41", "40"],
            &["`logit_bias`", "token 40", "below 40"],
            &["`logits`", "banned", "row 7"],
        ];
        samples.drain(2..8).zip(refusals).for_each(|(sample, words)| assert_refused(sample, words));
        assert_eq!(
            all(Ok(samples))?.iter().map(Sample::token).collect::<Vec<_>>(),
            [alone, alone, 31]
        );
        assert!(samplers[2..8].iter().all(|sampler| sampler.output().is_empty()));
        Ok(())
    });
}

#[test]
fn any_view_of_the_logits_gives_what_its_copy_does() {
    on_every_device(|device| {
        for_all(12, (View::any(2), 0..3usize, 250..290usize), |(view, dtype, width)| {
            let logits = view.make(&[2, width], |len| normal(len, FLOATS[dtype], 1, device))?;
            let samples = |logits: &Tensor| {
                let params = plain().vocabulary(width - 3).logprobs(2);
                let penalised = Sampler::new(params.clone().repetition_penalty(3.0), 1)?;
                let mut samplers =
                    [Sampler::new(params, 2)?, penalised.with_prompt(&Vec::from_iter(0..200))];
                all(Sampler::sample_batch(&mut samplers, logits))
            };
            let copy: Vec<_> = values(&logits)?.into_iter().map(|value| value as f32).collect();
            assert_eq!(
                samples(&logits)?,
                samples(&tensor(&copy, (2, width), DType::F32, device)?)?
            );
            Ok(())
        })
    });
}

#[test]
fn clones_replay_forks_diverge_and_a_rewind_restores() {
    on_every_device(|device| {
        let row = Tensor::new(&normal_values(12, 0.5, 1)[..], device)?;
        let run = |sampler: &mut Sampler, steps| {
            (0..steps).map(|_| sampler.sample(&row)).collect::<Result<Vec<_>>>()
        };
        let processors = Processors {
            repetition: Some(1.5),
            frequency: 2.0,
            presence: 1.0,
            bias: vec![(2, 1.0), (5, 0.0)],
            prompt: vec![2, 3, 4],
            ..Processors::default()
        };
        let mut sampler = processors.sampler(plain(), 1)?;
        let start = run(&mut sampler, 5)?;
        let (mut clone, mut fork, mut same_seed) =
            (sampler.clone(), sampler.fork(2), sampler.fork(1));
        let rest = run(&mut sampler, 10)?;
        assert_eq!((&run(&mut clone, 10)?, &run(&mut same_seed, 10)?), (&rest, &rest));
        assert_ne!(run(&mut fork, 10)?, rest);
        for step in 5..15 {
            let logits = processors.apply(&values(&row)?, &fork.output()[..step], None);
            assert_eq!(
                Ranked::new(&logits, 1.0).nucleus(None, 1.0, 0.0, uniform(2, step)),
                Some(fork.output()[step])
            );
        }

        assert_refused(sampler.rewind(16), &["Sampler::rewind", "`tokens`", "16", "15"]);
        sampler.rewind(10)?;
        assert_eq!(sampler.output(), start);
        assert_eq!(run(&mut sampler, 10)?, rest);
        sampler.rewind(15)?;
        assert_eq!(run(&mut sampler, 15)?, [start, rest].concat());
        Ok(())
    });
}

#[test]
fn processors_out_of_range_are_refused_by_name() {
    let refused = |params, words: &[&str]| assert_refused(Sampler::new(params, 0), words);
    for bad in [f32::NAN, 0.0, -1.0, f32::INFINITY] {
        refused(
            plain().repetition_penalty(bad),
            &["Sampler::new", "`repetition_penalty`", &format!("{bad:?}")],
        );
    }
    for bad in [f32::NAN, 2.1, -2.1] {
        refused(plain().frequency_penalty(bad), &["`frequency_penalty`", "-2 to 2"]);
        refused(plain().presence_penalty(bad), &["`presence_penalty`", "-2 to 2"]);
        refused(plain().logit_bias([(7, 50.0 * bad)]), &["`logit_bias[7]`", "-100 to 100"]);
    }
    refused(plain().logprobs(257), &["`logprobs`", "257", "256"]);
    refused(plain().vocabulary(0), &["`vocabulary`", "is 0"]);
    refused(plain().vocabulary(1 << 24), &["`vocabulary`", "16777216"]);
    refused(
        plain().vocabulary(9).banned_tokens([2, 9]),
        &["`banned_tokens`", "token 9", "below 9"],
    );
    refused(plain().vocabulary(9).logit_bias([(9, 0.5)]), &["`logit_bias`", "token 9", "below 9"]);
}
