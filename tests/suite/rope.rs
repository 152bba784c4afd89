use candle_core::{DType, Device, Result, Tensor};
use candle_decode::Rope;
use candle_decode::kv_cache::Capacity;
use candle_decode::nn::Attention;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::attention::spoiled_cache;
use crate::support::data::{assert_close_sum, normal, values};
use crate::support::rows::bits;
use crate::support::views::View;
use crate::support::{FLOATS, assert_refused, for_all, on_every_device, on_every_target};

const POSITIONS: usize = 11;

#[test]
fn any_views_and_partial_rotations_match_f64() {
    let sizes = (1..4usize, prop_oneof![1..35usize, Just(64)], prop_oneof![Just(0), 0..20usize]);
    let positions = prop::collection::vec(0..POSITIONS as u32, 1..5);
    let case = (
        sizes,
        positions,
        any::<bool>(),
        [select(&FLOATS[..]), select(&FLOATS[..])],
        View::any(3),
        View::any(2),
    );
    on_every_target(|device| {
        for_all(
            96,
            &case,
            |((heads, pairs, rest), positions, interleaved, dtypes, view, table_view)| {
                let head_dim = 2 * pairs + rest;
                let x = view.make(&[positions.len(), heads, head_dim], |room| {
                    normal(room, dtypes[0], 1, device)
                })?;
                let table = |seed| {
                    table_view
                        .make(&[POSITIONS, pairs], |room| normal(room, dtypes[1], seed, device))
                };
                let (cos, sin) = (table(2)?, table(3)?);
                let rope = if interleaved {
                    Rope::interleaved(&cos, &sin)
                } else {
                    Rope::halves(&cos, &sin)
                }?;

                let (mut expected, cos, sin) = (values(&x)?, values(&cos)?, values(&sin)?);
                for (index, row) in expected.chunks_mut(head_dim).enumerate() {
                    for pair in 0..pairs {
                        let (a, b) = if interleaved {
                            (2 * pair, 2 * pair + 1)
                        } else {
                            (pair, pair + pairs)
                        };
                        let at = positions[index / heads] as usize * pairs + pair;
                        (row[a], row[b]) = (
                            row[a] * cos[at] - row[b] * sin[at],
                            row[b] * cos[at] + row[a] * sin[at],
                        );
                    }
                }
                let found = rope.apply(&x, &positions)?;
                assert_eq!((found.dims(), found.dtype()), (x.dims(), x.dtype()));
                assert_close_sum(&found, &expected, 0.2)
            },
        )
    });
}

#[test]
fn both_pairings_match_candle() {
    on_every_target(|device| {
        let (x, angles) = (
            normal((5, 3, 64), DType::F32, 1, &Device::Cpu)?,
            normal((5, 32), DType::F32, 2, &Device::Cpu)?,
        );
        let (cos, sin, by_head) =
            (angles.cos()?, angles.sin()?, x.transpose(0, 1)?.unsqueeze(0)?.contiguous()?);
        let tables = (cos.to_device(device)?, sin.to_device(device)?);
        for (ours, stock) in [
            (
                Rope::halves(&tables.0, &tables.1)?,
                candle_nn::rotary_emb::rope(&by_head, &cos, &sin)?,
            ),
            (
                Rope::interleaved(&tables.0, &tables.1)?,
                candle_nn::rotary_emb::rope_i(&by_head, &cos, &sin)?,
            ),
        ] {
            let found = ours.apply(&x.to_device(device)?, &[0, 1, 2, 3, 4])?;
            assert_close_sum(&found.transpose(0, 1)?, &values(&stock)?, 0.2)?;
        }
        Ok(())
    });
}

#[test]
fn a_step_and_the_layer_turn_each_token_by_its_own_position() {
    on_every_device(|device| {
        let table = |seed| normal((POSITIONS, 4), DType::F32, seed, device);
        let (rope, x) =
            (Rope::halves(&table(1)?, &table(2)?)?, normal((5, 2, 8), DType::F32, 3, device)?);
        let mut cache = spoiled_cache([2, 8], DType::F32, Capacity::tokens(64), device)?;
        let (first, second) = (cache.add_sequence()?, cache.add_sequence()?);
        let mut step = cache.begin_step(&[(first, 5)])?;
        step.append(0, &x, &x)?;
        step.commit()?;

        let mut step = cache.begin_step(&[(first, 2), (second, 3)])?;
        let turned = rope.apply(&x, &[5, 6, 0, 1, 2])?;
        assert_eq!(bits(&step.rotate(&rope, &x)?)?, bits(&turned)?);
        let expected = bits(&Attention::new(0).forward(&turned, &turned, &x, &mut step)?)?;
        let layer = Attention::new(0).rope(rope);
        assert_eq!(bits(&layer.attend(&x, &step)?)?, expected);
        assert_eq!(bits(&layer.forward(&x, &x, &x, &mut step)?)?, expected);
        Ok(())
    });
}

#[test]
fn refusals_name_the_argument() {
    on_every_device(|device| {
        let make = |dims: &[usize]| -> Result<Tensor> { normal(dims, DType::F32, 1, device) };
        let table = make(&[4, 3])?;
        assert_refused(Rope::halves(&make(&[4])?, &table), &["Rope::halves", "`cos`", "[4]"]);
        assert_refused(
            Rope::interleaved(&table, &make(&[4, 2])?),
            &["Rope::interleaved", "`sin`", "[4, 2]"],
        );
        let rope = Rope::halves(&table, &table)?;
        assert_refused(rope.apply(&make(&[2, 1, 5])?, &[0, 1]), &["Rope::apply", "`x`", "3 pairs"]);
        assert_refused(rope.apply(&make(&[2, 1, 6])?, &[0]), &["`x`", "[2, 1, 6]", "[1, heads"]);
        assert_refused(
            rope.apply(&make(&[2, 1, 6])?, &[0, 4]),
            &["positions[1]", "is 4", "4 positions"],
        );
        assert_refused(
            rope.apply(&Tensor::zeros((1, 1, 6), DType::U8, device)?, &[0]),
            &["`x`", "U8"],
        );
        Ok(())
    });
}

#[test]
fn tables_that_have_lost_their_positions_are_refused() {
    on_every_device(|device| {
        let rope = |positions: u32, held_in, stored_in| {
            let positions = Tensor::from_iter((0..positions).map(|at| at as f32), &Device::Cpu)?;
            let positions = positions.to_dtype(held_in)?.to_dtype(DType::F32)?.unsqueeze(1)?;
            let angles = positions.broadcast_mul(&Tensor::new(&[1f32, 0.01], &Device::Cpu)?)?;
            let stored = |table: Tensor| table.to_dtype(stored_in)?.to_device(device);
            Rope::halves(&stored(angles.cos()?)?, &stored(angles.sin()?)?)
        };
        for stored_in in FLOATS {
            assert_refused(rope(258, DType::BF16, stored_in), &["`cos`", "256 and 257", "BF16"]);
            assert_refused(rope(2050, DType::F16, stored_in), &["`cos`", "2048 and 2049", " F16"]);
            // These hold every position, however their cosines and sines were rounded afterwards.
            rope(257, DType::BF16, stored_in)?;
            rope(2049, DType::F16, stored_in)?;
            rope(4096, DType::F32, stored_in)?;
        }
        Ok(())
    });
}

#[test]
fn frequencies_turn_late_positions_as_exactly_as_early_ones() {
    const FREQUENCIES: [f32; 2] = [1.0, 0.3];
    on_every_device(|device| {
        let positions = [0, 1, 257, 99_999];
        let x = Tensor::new(&[[[1f32, 0., 0., 1.]]; 4], device)?;
        let halves = Rope::halves_from_frequencies(&FREQUENCIES, 100_000, device)?;
        let interleaved = Rope::interleaved_from_frequencies(&FREQUENCIES, 100_000, device)?;
        for (rope, order) in [(halves, [0, 2, 1, 3]), (interleaved, [0, 1, 2, 3])] {
            let expected = positions.into_iter().flat_map(|position| {
                let [a, b] =
                    FREQUENCIES.map(|frequency| f64::from(position) * f64::from(frequency));
                order.map(|at| f64::from([a.cos(), a.sin(), -b.sin(), b.cos()][at] as f32))
            });
            assert_eq!(values(&rope.apply(&x, &positions)?)?, Vec::from_iter(expected));
        }
        let refused = |frequencies: &[f32], positions, words: &[&str]| {
            assert_refused(Rope::halves_from_frequencies(frequencies, positions, device), words);
        };
        refused(&[], 4, &["Rope::halves_from_frequencies", "radians_per_position"]);
        refused(&[1.0, f32::NAN], 4, &["radians_per_position[1]", "NaN"]);
        refused(&FREQUENCIES, 0, &["positions", "0"]);
        refused(&FREQUENCIES, usize::MAX / 4, &["positions", "memory"]);
        Ok(())
    });
}
