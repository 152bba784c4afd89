use candle_core::{DType, Device, IndexOp, Result, Tensor};
use candle_decode::kv_cache::{Draft, keep_accepted, scatter};
use proptest::prelude::*;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::data::{Expected, noise, offsets, storage_bytes};
use crate::support::views::View;
use crate::support::{assert_refused, byte_dtypes, for_all, on_every_device};

/// Adds one layer's moves to what is expected of its storage.
fn expect(expected: &mut Expected, layer: &Tensor, drafts: &[Draft<'_>]) -> Result<()> {
    for (sequence, draft) in drafts.iter().enumerate() {
        let base = draft.length - draft.drafted;
        let first_slot = offsets(&layer.i(sequence)?.narrow(2, 0, 1)?);
        for (to, from) in draft.accepted.iter().enumerate() {
            let (to, from) = ((base + to) * layer.stride()[3], (base + from) * layer.stride()[3]);
            first_slot.iter().for_each(|at| expected.copy_within(at + to, at + from));
        }
    }
    Ok(())
}

/// Compacts layers with separate storages, and compares every byte with a plain loop.
fn check(layers: &[Tensor], drafts: &[Draft<'_>]) -> Result<()> {
    let mut expected = layers.iter().map(Expected::unchanged).collect::<Result<Vec<_>>>()?;
    expected
        .iter_mut()
        .zip(layers)
        .try_for_each(|(expected, layer)| expect(expected, layer, drafts))?;
    keep_accepted(layers, drafts)?;
    expected.iter().try_for_each(Expected::assert)
}

/// A draft's length and count, and any number of its indices in any order.
fn random_draft(length: usize, drafted: usize, rng: &mut SmallRng) -> (usize, usize, Vec<usize>) {
    let mut accepted: Vec<usize> = (0..drafted).collect();
    accepted.shuffle(rng);
    accepted.truncate(rng.random_range(0..=drafted));
    (length, drafted, accepted)
}

fn as_drafts(owned: &[(usize, usize, Vec<usize>)]) -> Vec<Draft<'_>> {
    owned
        .iter()
        .map(|(length, drafted, accepted)| Draft { length: *length, drafted: *drafted, accepted })
        .collect()
}

/// Every `stride`-th of the 864 cases of TensorRT-LLM's test for this operation.
fn reference_cases(stride: usize) {
    on_every_device(|device| {
        for case in (0..864).step_by(stride) {
            let (mut digits, mut rng) = (case, SmallRng::seed_from_u64(case as u64));
            let mut pick = |choices: &[usize]| {
                let choice = choices[digits % choices.len()];
                digits /= choices.len();
                choice
            };
            let (heads, head_dim, layers) =
                (pick(&[1, 4, 8]), pick(&[64, 67, 128]), pick(&[1, 32, 45]));
            let (batch, dtype) = (pick(&[1, 5]), [DType::U8, DType::F16][pick(&[0, 1])]);
            let (most, separate, slots) = (pick(&[5, 63]), pick(&[0, 1]) == 1, pick(&[100, 200]));
            let drafts = (0..batch).map(|_| {
                let drafted = if separate { rng.random_range(1..most) } else { most };
                random_draft(rng.random_range(most..slots), drafted, &mut rng)
            });
            let drafts: Vec<_> = drafts.collect();
            let layers = (0..layers)
                .map(|seed| noise(&[batch, 2, heads, slots, head_dim], dtype, seed as u64, device));
            check(&layers.collect::<Result<Vec<_>>>()?, &as_drafts(&drafts))?;
        }
        Ok(())
    });
}

#[test]
fn reference_cases_covering_every_value() {
    reference_cases(37);
}

#[test]
#[ignore = "moves about 50 GB"]
fn reference_cases_all() {
    reference_cases(1);
}

#[test]
fn matches_candles_index_select() {
    on_every_device(|device| {
        let layer = noise(&[1, 2, 3, 9, 5], DType::F32, 1, device)?;
        let expected = layer
            .to_device(&Device::Cpu)?
            .index_select(&Tensor::new(&[0u32, 1, 6, 2, 3, 5, 6, 7, 8], &Device::Cpu)?, 3)?;
        keep_accepted(
            std::slice::from_ref(&layer),
            &[Draft { length: 8, drafted: 6, accepted: &[4, 0, 1] }],
        )?;
        assert!(storage_bytes(&layer)? == storage_bytes(&expected)?);
        Ok(())
    });
}

#[test]
fn every_ordered_choice_from_five_drafts() {
    let mut choices = vec![vec![]];
    for at in 0.. {
        let Some(choice) = choices.get(at).cloned() else { break };
        choices
            .extend((0..5).filter(|i| !choice.contains(i)).map(|i| [&choice[..], &[i]].concat()));
    }
    assert_eq!(choices.len(), 326);
    let drafts: Vec<_> =
        choices.iter().map(|accepted| Draft { length: 6, drafted: 5, accepted }).collect();
    on_every_device(|device| check(&[noise(&[326, 2, 1, 7, 3], DType::F16, 1, device)?], &drafts));
}

#[test]
fn thousands_of_accepted_tokens() {
    let mut accepted: Vec<usize> = (0..3000).collect();
    accepted.shuffle(&mut SmallRng::seed_from_u64(1));
    let drafts = [3000, 2000].map(|count| Draft {
        length: 3001,
        drafted: 3000,
        accepted: &accepted[..count],
    });
    on_every_device(|device| check(&[noise(&[2, 2, 1, 3001, 8], DType::F32, 1, device)?], &drafts));
}

#[test]
fn any_views_and_dtypes_in_layers_that_differ() {
    on_every_device(|device| {
        let head_dim = prop::sample::select(vec![1, 3, 8, 16, 31, 32, 33]);
        let layer = (1..4usize, head_dim, prop::sample::select(byte_dtypes(device)), View::any(5));
        let cases = (1..4usize, 1..12usize, prop::collection::vec(layer, 1..4), any::<u64>());
        for_all(300, cases, |(batch, slots, layers, seed)| {
            let mut rng = SmallRng::seed_from_u64(seed);
            let drafts = (0..batch).map(|_| {
                let length = rng.random_range(0..=slots);
                random_draft(length, rng.random_range(0..=length), &mut rng)
            });
            let drafts: Vec<_> = drafts.collect();
            let layers = layers.into_iter().map(|(heads, head_dim, dtype, view)| {
                view.make(&[batch, 2, heads, slots, head_dim], |room| {
                    noise(&[room], dtype, seed, device)
                })
            });
            check(&layers.collect::<Result<Vec<_>>>()?, &as_drafts(&drafts))
        })
    });
}

#[test]
fn layers_that_share_one_storage() {
    let drafts = [Draft { length: 6, drafted: 4, accepted: &[3, 0, 1] }; 2];
    on_every_device(|device| {
        for axis in 0..6 {
            let mut dims = vec![2, 2, 2, 6, 8];
            dims.insert(axis, 3);
            let all = noise(&dims, DType::BF16, 1, device)?;
            let layers = [2, 0]
                .map(|layer| all.narrow(axis, layer, 1).and_then(|t| t.squeeze(axis)).unwrap());
            let mut expected = Expected::unchanged(&all)?;
            layers.iter().try_for_each(|layer| expect(&mut expected, layer, &drafts))?;
            keep_accepted(&layers, &drafts)?;
            expected.assert()?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "reserves 5 GiB"]
fn offsets_beyond_32_bits() {
    const SLOTS: usize = 5 << 22;
    on_every_device(|device| {
        let layer = Tensor::zeros((1, 2, 1, SLOTS, 128), DType::U8, device)?;
        let (k, v) = (
            noise(&[1, 1, 3, 128], DType::U8, 1, device)?,
            noise(&[1, 1, 3, 128], DType::U8, 2, device)?,
        );
        let halves =
            [0, 1].map(|half| layer.narrow(1, half, 1).and_then(|t| t.squeeze(1)).unwrap());
        scatter(&halves[0], &halves[1], &k, &v, &Tensor::new(&[SLOTS as u32 - 3], &Device::Cpu)?)?;
        keep_accepted(
            std::slice::from_ref(&layer),
            &[Draft { length: SLOTS, drafted: 3, accepted: &[2, 0] }],
        )?;
        for (half, new) in halves.iter().zip([k, v]) {
            let (found, new) =
                (half.narrow(2, SLOTS - 4, 4)?.force_contiguous()?, storage_bytes(&new)?);
            assert_eq!(
                storage_bytes(&found)?,
                [&[0; 128], &new[256..], &new[..128], &new[256..]].concat()
            );
        }
        Ok(())
    });
}

#[test]
fn refusals_name_the_argument_and_write_nothing() {
    on_every_device(|device| {
        let make = |seed| noise(&[2, 2, 2, 8, 4], DType::F16, seed, device);
        let (first, second) = (make(1)?, make(2)?);
        let before = [Expected::unchanged(&first)?, Expected::unchanged(&second)?];
        let good = Draft { length: 8, drafted: 4, accepted: &[3, 1] };
        let with_draft = |draft| keep_accepted(&[first.clone(), second.clone()], &[good, draft]);
        assert_refused(
            with_draft(Draft { accepted: &[0, 4], ..good }),
            &["keep_accepted", "drafts[1].accepted", "holds 4"],
        );
        assert_refused(
            with_draft(Draft { accepted: &[usize::MAX], ..good }),
            &["drafts[1].accepted"],
        );
        assert_refused(
            with_draft(Draft { accepted: &[2, 1, 2], ..good }),
            &["drafts[1].accepted", "2 twice"],
        );
        assert_refused(
            with_draft(Draft { length: 3, ..good }),
            &["drafts[1].drafted", "is 4", "3"],
        );
        assert_refused(
            with_draft(Draft { length: 9, ..good }),
            &["drafts[1].length", "is 9", "8 slots"],
        );

        let with_layer = |layer: Tensor| keep_accepted(&[first.clone(), layer], &[good; 2]);
        assert_refused(with_layer(first.clone()), &["layers[1]", "overlaps `layers[0]`"]);
        assert_refused(with_layer(first.narrow(4, 1, 2)?), &["layers[1]", "overlaps"]);
        assert_refused(
            with_layer(second.narrow(0, 0, 1)?),
            &["layers[1]", "[1, 2, 2, 8, 4]", "2 drafts"],
        );
        assert_refused(with_layer(second.narrow(1, 0, 1)?), &["layers[1]", "[2, 1, 2, 8, 4]"]);
        assert_refused(with_layer(second.narrow(3, 0, 7)?), &["drafts[0].length", "7 slots"]);
        assert_refused(
            with_layer(second.i(0)?.broadcast_as(second.dims())?),
            &["layers[1]", "repeats"],
        );
        before.iter().try_for_each(Expected::assert)
    });
}
