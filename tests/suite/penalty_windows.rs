//! Penalties over a part of the history, and along long drafts.

use candle_core::{DType, Tensor};
use candle_decode::DraftTree;
use candle_decode::sampler::{Proposal, Sampler};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::allocator::allocated_bytes;
use crate::support::data::{normal, values};
use crate::support::on_every_device;
use crate::support::sampling::{Processors, plain, tokens_of};

const WIDTH: usize = 9;
const PROMPT: [u32; 6] = [1, 2, 2, 7, 0, 3];
const WINDOWS: [usize; 6] = [0, 1, 3, 6, 11, usize::MAX];

fn penalties(prompt: &[u32]) -> Processors {
    let prompt = prompt.to_vec();
    Processors {
        repetition: Some(1.6),
        frequency: 0.7,
        presence: 0.4,
        prompt,
        ..Processors::default()
    }
}

#[test]
fn penalties_see_the_last_tokens_through_pushes_and_rewinds() {
    on_every_device(|device| {
        let logits = normal(WIDTH, DType::F32, 1, device)?;
        let mut rng = SmallRng::seed_from_u64(2);
        for window in WINDOWS {
            let mut windowed = penalties(&PROMPT).sampler(plain().penalty_window(window), 0)?;
            for _ in 0..16 {
                match rng.random_range(0..4) {
                    0 => windowed.rewind(rng.random_range(0..=windowed.output().len().min(4)))?,
                    1 => windowed.push(&[rng.random_range(0..WIDTH as u32); 2])?,
                    _ => drop(windowed.sample(&logits)?),
                }
                let output = windowed.output();
                let unseen = (PROMPT.len() + output.len()).saturating_sub(window);
                let mut shortened =
                    penalties(&PROMPT[unseen.min(PROMPT.len())..]).sampler(plain(), 0)?;
                shortened.push(&output[unseen.saturating_sub(PROMPT.len())..])?;
                let distribution = |sampler: &Sampler| values(&sampler.probabilities(&logits)?);
                assert_eq!(
                    distribution(&windowed)?,
                    distribution(&shortened)?,
                    "{window} of {output:?}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn the_window_moves_along_each_path_of_a_tree() {
    on_every_device(|device| {
        let row = normal(WIDTH, DType::F32, 3, device)?;
        for window in WINDOWS {
            let mut sampler = penalties(&PROMPT).sampler(plain().penalty_window(window), 4)?;
            let mut stepping = sampler.clone();
            let right = (0..9).map(|_| stepping.sample(&row)).collect::<Result<Vec<_>, _>>()?;
            // Each right draft has a wrong sibling before it, which must not count.
            let parents = (0..16usize).map(|draft| (draft / 2 * 2).checked_sub(1));
            let pairs = right[..8].iter().flat_map(|&token| [(token + 1) % WIDTH as u32, token]);
            let (tree, drafts) = (DraftTree::new(parents)?, Vec::from_iter(pairs));
            let verdict =
                sampler.verify(Proposal::new(&tree, &drafts), &row.broadcast_left(17)?)?;
            assert_eq!(tokens_of(&verdict), right, "a window of {window}");
        }
        Ok(())
    });
}

#[test]
fn a_penalised_chain_takes_memory_in_proportion_to_its_length() {
    on_every_device(|device| {
        let bytes = |length: usize| {
            let (chain, drafts) = (DraftTree::chain(length), Vec::from_iter(0..length as u32));
            let logits = Tensor::zeros(length, DType::F32, device)?.broadcast_left(1 + length)?;
            let mut sampler = Sampler::new(plain().temperature(0.0).presence_penalty(1.0), 0)?;
            let before = allocated_bytes();
            let verdict = sampler.verify(Proposal::new(&chain, &drafts), &logits)?;
            assert_eq!(verdict.accepted().len(), length);
            Ok::<_, candle_core::Error>(allocated_bytes() - before)
        };
        // A GPU takes a copy of all logits, so it gets no long chain.
        let found = bytes(100)?;
        if crate::support::on_the_host(device) {
            assert!(bytes(2000)? < 2 * 20 * found);
        }
        Ok(())
    });
}
