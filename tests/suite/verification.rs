//! Draft verification, token by token. `verification_statistics.rs` tests its distribution.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::sampler::{Proposal, Sampler, SamplingParams};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::data::{normal, normal_values, tensor};
use crate::support::ranking::{SHAPES, shaped_row};
use crate::support::sampling::{Processors, all, plain, random_mask, tokens_of};
use crate::support::{FLOATS, assert_refused, on_every_device, on_every_target, on_the_cpu};

fn filters() -> [SamplingParams; 5] {
    [
        plain().temperature(0.0),
        plain(),
        plain().top_k(3),
        plain().temperature(1.5).top_p(0.7),
        plain().min_p(0.2),
    ]
}

fn penalties() -> Processors {
    let prompt = vec![0, 3];
    Processors {
        repetition: Some(1.4),
        frequency: 0.9,
        presence: 0.5,
        bias: vec![(1, 0.7)],
        prompt,
        ..Processors::default()
    }
}

#[test]
fn without_probabilities_a_tree_gives_the_samples_of_plain_decoding() {
    const WIDTH: usize = 6;
    on_every_target(|device| {
        let mut rng = SmallRng::seed_from_u64(2);
        // A chain, no draft, a random tree, and a full tree of 6 + 36 drafts with 30 below those.
        let random = (0..20).map(|draft: usize| rng.random_range(0..=draft / 2).checked_sub(1));
        let full = DraftTree::new((0..72).map(|draft: usize| (draft / WIDTH).checked_sub(1)))?;
        let trees = [DraftTree::chain(3), DraftTree::default(), DraftTree::new(random)?, full];
        let rows = trees.iter().map(|tree| 1 + tree.len()).sum();
        let mut deepest = 0;
        for (seed, params) in (0..).zip(filters()) {
            let logits = normal((rows, WIDTH), FLOATS[seed as usize % 3], seed, &Device::Cpu)?;
            let tokens: Vec<u32> =
                (0..72).map(|draft| (draft + seed as u32) % WIDTH as u32).collect();
            let masks: Vec<u32> = (0..73).map(|_| random_mask(WIDTH, &mut rng)[0] | 2).collect();
            let mut start = penalties().sampler(params.logprobs(2), seed)?;
            on_the_cpu(|_| start.sample(&logits.get(0)?))?;

            let mut samplers = vec![start.clone(); trees.len()];
            let proposals = trees.iter().map(|tree| {
                Proposal::new(tree, &tokens[..tree.len()]).masks(&masks[..=tree.len()])
            });
            let batch = samplers.iter_mut().zip(proposals);
            let verdicts = all(Sampler::verify_batch(batch, &logits.to_device(device)?))?;
            let mut root = 0;
            for ((tree, verdict), sampler) in trees.iter().zip(verdicts).zip(samplers) {
                let (mut reference, mut path, mut samples) =
                    (start.clone(), Vec::new(), Vec::new());
                loop {
                    let at = path.last().copied();
                    let node = at.map_or(0, |draft| 1 + draft);
                    let request = [(&mut reference, Some(&masks[node..=node]))];
                    let row = logits.get(root + node)?;
                    samples
                        .extend(on_the_cpu(|_| all(Sampler::sample_batch_masked(request, &row)))?);
                    let guessed = |&draft: &usize| {
                        tree.parents()[draft] == at && tokens[draft] == samples[path.len()].token()
                    };
                    let Some(draft) = (0..tree.len()).find(guessed) else { break };
                    path.push(draft);
                }
                assert_eq!((verdict.accepted(), verdict.samples()), (&path[..], &samples[..]));
                assert_eq!(format!("{sampler:?}"), format!("{reference:?}"));
                (root, deepest) = (root + 1 + tree.len(), deepest.max(path.len()));
            }
        }
        assert!(deepest >= 3, "{deepest}");
        Ok(())
    });
}

#[test]
fn penalties_count_the_drafts_on_a_nodes_own_path() {
    on_every_target(|device| {
        // Token 0 stays ahead for three draws, and draft 0 must not count against its sibling's line.
        let logits = Tensor::new(&[[2.5f32, 0.]; 7], device)?;
        let tree = DraftTree::new([None, None, Some(1), Some(2), Some(3), Some(3)])?;
        let mut sampler = Sampler::new(plain().temperature(0.0).frequency_penalty(1.0), 0)?;
        let verdict = sampler.verify(Proposal::new(&tree, &[1, 0, 0, 0, 0, 1]), &logits)?;
        assert_eq!(
            (verdict.accepted(), &tokens_of(&verdict)[..]),
            (&[1, 2, 3, 5][..], &[0, 0, 0, 1, 0][..])
        );
        Ok(())
    });
}

#[test]
fn drafts_of_different_lengths_accept_no_more_than_they_hold() {
    on_every_target(|device| {
        let logits = Tensor::new(&[[99f32, 0.]; 9], device)?;
        let (trees, certain) = ([2, 5].map(DraftTree::chain), Tensor::new(&[[1f32, 0.]], device)?);
        for with_probabilities in [false, true] {
            let proposals = trees.iter().map(|tree| {
                let proposal = Proposal::new(tree, &[0; 5][..tree.len()]);
                if with_probabilities {
                    proposal.probabilities_in(&certain, &[0; 5][..tree.len()])
                } else {
                    proposal
                }
            });
            let mut samplers = vec![Sampler::new(plain(), 0)?; 2];
            let verdicts = all(Sampler::verify_batch(samplers.iter_mut().zip(proposals), &logits))?;
            assert_eq!(
                [verdicts[0].accepted(), verdicts[1].accepted()],
                [&[0, 1][..], &[0, 1, 2, 3, 4]]
            );
            assert_eq!([samplers[0].output().len(), samplers[1].output().len()], [3, 6]);
        }
        Ok(())
    });
}

#[test]
fn a_draft_that_the_target_cannot_draw_is_rejected() {
    on_every_target(|device| {
        // A draft probability of 0 makes the product with any uniform 0, as a uniform of 0 would.
        let (tree, draft) =
            (DraftTree::chain(1), Tensor::new(&[[1f32, 0., 0.], [0.5, 0.5, 1e-30]], device)?);
        let cases = [
            (plain(), [0., 0., f32::NEG_INFINITY], !0),
            (plain(), [0., 0., -40.], !0),
            (plain(), [0., f32::INFINITY, 0.], !0),
            (plain(), [0.; 3], 0b011),
            (plain().banned_tokens([2]), [0.; 3], !0),
            (plain().vocabulary(2), [0.; 3], !0),
            (plain().top_k(2), [0.; 3], !0),
            (plain().top_p(0.6), [0.; 3], !0),
            (plain().min_p(0.5), [0., 0., -1.], !0),
            (plain().temperature(0.0), [0.; 3], !0),
        ];
        for (params, row, mask) in cases {
            let masks = [mask; 2];
            let bare = Proposal::new(&tree, &[2]).masks(&masks);
            let proposals =
                [bare, bare.probabilities_in(&draft, &[0]), bare.probabilities_in(&draft, &[1])];
            let mut samplers = vec![Sampler::new(params.clone(), 1)?; 3];
            let logits = Tensor::new(&row, device)?.broadcast_left(6)?;
            for verdict in all(Sampler::verify_batch(samplers.iter_mut().zip(proposals), &logits))?
            {
                assert!(verdict.accepted().is_empty() && tokens_of(&verdict)[0] < 2, "{params:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn rejection_sampling_gives_one_verdict_in_any_batch_and_everywhere() {
    on_every_target(|device| {
        let tree = DraftTree::new([None, None, Some(1)])?;
        let (mut accepted, mut rejected) = (0, 0);
        for shape in 0..SHAPES {
            // The largest gives a GPU's threads more than one load each.
            let width = [33, 5000, 257, 700][shape % 4];
            let row = shaped_row(shape, width, 1);
            let logits = tensor(&row, width, FLOATS[shape % 3], &Device::Cpu)?.broadcast_left(4)?;
            let noisy = (tensor(&row, width, DType::F32, &Device::Cpu)?
                + tensor(&normal_values(width, 0.8, 2), width, DType::F32, &Device::Cpu)?)?;
            let draft = candle_nn::ops::softmax(&noisy, 0)?;
            let mut drafter = Sampler::new(plain(), 9)?;
            let tokens = (0..3)
                .map(|_| on_the_cpu(|_| drafter.sample(&noisy)))
                .collect::<Result<Vec<_>>>()?;
            // Each request has its own tensor, and their dtypes differ.
            let drafts =
                [draft.to_dtype(FLOATS[shape % 3])?, draft.clone(), draft.to_dtype(DType::BF16)?]
                    .map(|draft| draft.broadcast_left(3));
            let drafts = drafts.into_iter().collect::<Result<Vec<_>>>()?;
            let start = |index: usize| {
                penalties()
                    .sampler(filters()[1 + (shape + index) % 4].clone().logprobs(1), index as u64)
            };
            let alone = |index: usize, device: &Device| {
                let draft = drafts[index].t()?.contiguous()?.to_device(device)?.t()?;
                start(index)?.verify(
                    Proposal::new(&tree, &tokens).probabilities(&draft),
                    &logits.to_device(device)?,
                )
            };
            let expected = (0..3)
                .map(|index| on_the_cpu(|cpu| alone(index, cpu)))
                .collect::<Result<Vec<_>>>()?;
            assert_eq!(alone(0, device)?, expected[0], "shape {shape}");

            let drafts = drafts
                .iter()
                .map(|draft| draft.contiguous()?.to_device(device))
                .collect::<Result<Vec<_>>>()?;
            let proposals =
                drafts.iter().map(|draft| Proposal::new(&tree, &tokens).probabilities(draft));
            let mut samplers = (0..3).map(start).collect::<Result<Vec<_>>>()?;
            let logits = logits.repeat((3, 1))?.to_device(device)?;
            assert_eq!(
                all(Sampler::verify_batch(samplers.iter_mut().zip(proposals), &logits))?,
                expected,
                "shape {shape}"
            );
            accepted += expected.iter().filter(|verdict| !verdict.accepted().is_empty()).count();
            rejected += expected.iter().filter(|verdict| verdict.accepted().is_empty()).count();
        }
        assert!(accepted >= 5 && rejected >= 5, "{accepted} and {rejected}");
        Ok(())
    });
}

#[test]
fn rejection_streams_are_the_same_everywhere() {
    let hashed = |step: u32, scale: f32| {
        Vec::from_iter((0..600u32).map(|i| (i.wrapping_mul(step) >> 20) as f32 / scale))
    };
    on_every_target(|device| {
        let logits = Tensor::new(hashed(2_654_435_761, 2048.0), device)?.broadcast_left(4)?;
        let draft = Tensor::new(hashed(1_640_531_527, 4096.0), device)?.broadcast_left(3)?;
        let (tree, mut sampler) =
            (DraftTree::new([None, None, Some(0)])?, Sampler::new(plain().top_p(0.9), 42)?);
        for step in 0..6 {
            let tokens = [step, 100 + step, 200 + step];
            sampler.verify(Proposal::new(&tree, &tokens).probabilities(&draft), &logits)?;
        }
        assert_eq!(sampler.output(), [100, 88, 1, 275, 461, 3, 203, 103, 4, 207, 105, 309]);
        Ok(())
    });
}

#[test]
fn a_bad_row_counts_only_where_plain_decoding_would_meet_it() {
    on_every_target(|device| {
        let (good, bad, tree) =
            ([0f32, 99.], [f32::NAN; 2], DraftTree::new([None, None, Some(1)])?);
        let rows = [[good, bad, good, good], [good, good, good, bad], [bad, good, good, good]];
        let logits = Tensor::new(&rows, device)?.flatten_to(1)?;
        let mut samplers = vec![Sampler::new(plain().logprobs(1), 0)?; 3];
        let batch = samplers.iter_mut().map(|sampler| (sampler, Proposal::new(&tree, &[0, 1, 1])));
        let mut verdicts = Sampler::verify_batch(batch, &logits)?;
        assert_refused(verdicts.remove(2), &["Sampler::verify_batch", "NaN", "row 8"]);
        let verdicts = all(Ok(verdicts))?;
        assert_eq!([verdicts[0].accepted(), verdicts[1].accepted()], [&[1, 2][..], &[1]]);
        assert_eq!(
            samplers.iter().map(Sampler::output).collect::<Vec<_>>(),
            [&[1; 3][..], &[1; 2], &[]]
        );
        Ok(())
    });
}

#[test]
fn a_bad_proposal_fails_alone_and_changes_nothing() {
    on_every_device(|device| {
        let (tree, logits) = (DraftTree::chain(2), Tensor::new(&[[0f32, 99., 0.]; 6], device)?);
        let rows = [[0., 1., 0.], [f32::NAN, 1., 0.], [-0.1, 1., 0.], [0., 1.5, 0.], [0.; 3]];
        let draft = Tensor::new(&rows, device)?;
        let (narrow, integers) = (draft.narrow(1, 0, 2)?, Tensor::new(&[[0u32, 1, 0]; 2], device)?);
        let good = Proposal::new(&tree, &[1, 1]);
        let no_distribution: &[&str] = &["`probabilities`", "no distribution", "row 1"];
        let elsewhere = Tensor::new(&[[0f32, 1., 0.]; 2], &Device::Cpu)?;
        let mut cases: Vec<(_, &[&str])> = vec![
            (Proposal::new(&tree, &[1]), &["Sampler::verify_batch", "`tokens`", "length 1", "2"]),
            (Proposal::new(&tree, &[1, 3]), &["`tokens[1]`", "is 3", "less than 3"]),
            (good.masks(&[!0; 2]), &["`masks`", "2 words", "3 × at least 1"]),
            (good.masks(&[!0; 4]), &["`masks`", "4 words"]),
            (good.probabilities(&draft), &["`probabilities`", "[5, 3]", "[2, 3]"]),
            (good.probabilities(&integers), &["`probabilities`", "U32"]),
            (good.probabilities_in(&narrow, &[0, 0]), &["`probabilities`", "[5, 2]", "[rows, 3]"]),
            (good.probabilities_in(&draft, &[0]), &["`rows`", "length 1"]),
            (good.probabilities_in(&draft, &[0, 5]), &["`rows[1]`", "is 5", "less than 5"]),
            (good.probabilities_in(&draft, &[0, 1]), no_distribution),
            (good.probabilities_in(&draft, &[0, 2]), no_distribution),
            (good.probabilities_in(&draft, &[0, 3]), no_distribution),
            (good.probabilities_in(&draft, &[0, 4]), no_distribution),
        ];
        if !device.is_cpu() {
            cases.push((good.probabilities(&elsewhere), &["`probabilities`", "is on Cpu"]));
        }
        for (proposal, words) in cases {
            let mut samplers = vec![Sampler::new(plain().logprobs(0), 0)?; 2];
            let mut verdicts =
                Sampler::verify_batch(samplers.iter_mut().zip([proposal, good]), &logits)?;
            assert_refused(verdicts.remove(0), words);
            assert_eq!([samplers[0].output(), samplers[1].output()], [&[][..], &[1; 3]]);
        }
        assert_refused(
            Sampler::new(plain(), 0)?.verify(good, &logits),
            &["Sampler::verify", "`logits`", "[6, 3]", "[3, vocabulary]"],
        );
        assert!(Sampler::verify_batch([], &logits.narrow(0, 0, 0)?)?.is_empty());
        Ok(())
    });
}
