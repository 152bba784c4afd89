use candle_core::{DType, Device, Result, Tensor};
use candle_decode::sampler::{Draw, NO_TOKEN, random_sample};
use proptest::prelude::*;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::data::{Expected, normal, tensor, values};
use crate::support::ranking::{Ranked, SHAPES, shaped_row};
use crate::support::views::{View, row_lengths};
use crate::support::{FLOATS, assert_refused, for_all, on_every_device, on_every_target};

const INF: f32 = f32::INFINITY;
const ALL: Draw = Draw { uniform: 0.5, top_p: 1.0, top_k: usize::MAX, temperature: 1.0 };

fn draw(uniform: f32, top_p: f32, top_k: usize, temperature: f32) -> Draw {
    Draw { uniform, top_p, top_k, temperature }
}

/// The tokens of one row under each of `draws`.
fn tokens(row: &Tensor, draws: &[Draw]) -> Result<Vec<u32>> {
    random_sample(&row.broadcast_left(draws.len())?, draws)?.to_vec1()
}

fn tokens_of(row: &[f32], draws: &[Draw], device: &Device) -> Result<Vec<u32>> {
    tokens(&Tensor::new(row, device)?, draws)
}

/// The reference rule in candle's own f32 operators.
fn with_candle(row: &Tensor, draw: &Draw) -> Result<f64> {
    let (sorted, _) =
        row.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.contiguous()?.sort_last_dim(false)?;
    let mut sum = 0.0;
    let probabilities =
        values(&candle_nn::ops::softmax_last_dim(&(&sorted / f64::from(draw.temperature))?)?)?;
    let cumulative: Vec<f64> = probabilities.iter().map(|p| (sum += p, sum).1).collect();
    let limit =
        if draw.top_k > 1 { cumulative[draw.top_k - 1].min(draw.top_p.into()) } else { 0.0 };
    Ok(values(&sorted)?[cumulative.partition_point(|&sum| sum < limit * f64::from(draw.uniform))])
}

#[test]
fn reference_cases_match_f64_and_candle() {
    let d = [
        draw(0.8, 0.8, 3, 0.5),
        draw(0.05, 0.9, 5, 1.0),
        draw(0.15, 0.85, 10, 2.0),
        draw(0.08, 0.0, 3, 0.5),
        draw(0.5, 0.9, 1, 1.0),
        draw(0.15, 0.0, 1, 2.0),
        draw(0.08, 0.8, 50, 1.0),
        draw(0.08, 1.0, 25, 1.0),
    ];
    let singles = [512, 4096, 16384, 512, 4096, 16384, 32000, 32000]
        .into_iter()
        .zip(d.map(|draw| vec![draw]));
    let others = [
        (119_696, vec![draw(0.015, 1.0, 100, 1.0)]),
        (512, d[..4].to_vec()),
        (4096, [&d[4..], &d[..4]].concat()),
        (16384, vec![d[2], d[4]]),
    ];
    let cases: Vec<(usize, Vec<Draw>)> = singles.chain(others).collect();
    on_every_target(|device| {
        let (mut rng, mut ties) = (SmallRng::seed_from_u64(1), 0);
        for ((vocabulary, draws), dtype) in
            cases.iter().flat_map(|case| FLOATS.map(|dtype| (case, dtype)))
        {
            let mut data: Vec<f32> =
                (0..draws.len() * vocabulary).map(|i| (i % vocabulary) as f32 * 1e-4).collect();
            data.chunks_mut(*vocabulary).for_each(|row| row.shuffle(&mut rng));
            let logits = tensor(&data, (draws.len(), *vocabulary), dtype, device)?;
            let batch = random_sample(&logits, draws)?.to_vec1::<u32>()?;
            for (index, draw) in draws.iter().enumerate() {
                let (row, token) = (logits.get(index)?, batch[index]);
                assert_eq!(random_sample(&row, &[*draw])?.to_scalar::<u32>()?, token);
                let row_values = values(&row)?;
                assert_eq!(row_values[token as usize], with_candle(&row, draw)?);
                match Ranked::new(&row_values, draw.temperature).clipped(draw) {
                    Some(expected) => {
                        assert_eq!(token, expected, "{draw:?} of {vocabulary} in {dtype:?}")
                    }
                    None => ties += 1,
                }
            }
        }
        // 0.08 of 25 or 50 equal tokens ends on a token's edge, where the reference test too
        // accepts either of two equal logits.
        assert!(ties <= 4, "{ties}");
        Ok(())
    });
}

#[test]
fn agrees_with_sorting_on_every_shape_of_row() {
    on_every_target(|device| {
        let (mut rng, mut compared, mut total) = (SmallRng::seed_from_u64(2), 0, 0);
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
                let draws = [2, 7, 50, 700, vocabulary / 2, vocabulary - 1, vocabulary, usize::MAX]
                    .map(|top_k| {
                        draw(
                            rng.random(),
                            *[0.2, 0.9, 0.999, 1.0].choose(&mut rng).unwrap(),
                            top_k,
                            temperature,
                        )
                    });
                let ranked = Ranked::new(&values(&row)?, temperature);
                for (draw, token) in draws.iter().zip(tokens(&row, &draws)?) {
                    total += 1;
                    if let Some(expected) = ranked.clipped(draw) {
                        assert_eq!(token, expected, "{draw:?}, shape {shape} of {vocabulary}");
                        compared += 1;
                    }
                }
            }
        }
        assert!(compared * 100 > total * 97, "{compared} of {total}");
        Ok(())
    });
}

#[test]
fn any_view_gives_the_tokens_of_its_copy_and_is_not_modified() {
    on_every_target(|device| {
        let cases =
            (1..4usize, row_lengths(), View::any(2), prop::sample::select(&FLOATS[..]), 0f32..1.0);
        for_all(60, cases, |(batch, vocabulary, view, dtype, uniform)| {
            let logits = view.make(&[batch, vocabulary], |room| normal(room, dtype, 1, device))?;
            let (before, draws) =
                (Expected::unchanged(&logits)?, vec![draw(uniform, 0.9, 20, 2.0); batch]);
            let copy = logits.to_device(&Device::Cpu)?.force_contiguous()?;
            assert_eq!(
                random_sample(&logits, &draws)?.to_vec1::<u32>()?,
                random_sample(&copy, &draws)?.to_vec1::<u32>()?
            );
            before.assert()
        })
    });
}

#[test]
fn top_p_cuts_through_a_token() {
    on_every_target(|device| {
        let draws = [0.0, 0.53, 0.54, 0.93, 0.94, 1.0].map(|uniform| draw(uniform, 0.75, 3, 1.0));
        assert_eq!(
            tokens_of(&[0.4, 0.3, 0.2, 0.1].map(f32::ln), &draws, device)?,
            [0, 0, 1, 1, 2, 2]
        );
        Ok(())
    });
}

#[test]
fn equal_logits_rank_by_index() {
    on_every_target(|device| {
        let edges = [0.0, 0.8, 0.9, 1.0].map(|uniform| Draw { uniform, top_k: 2, ..ALL });
        assert_eq!(tokens_of(&[5., 3., 3., 3., 1.], &edges, device)?, [0, 0, 1, 1]);
        assert_eq!(tokens_of(&[-1., -0.0, 0.0, -0.0], &edges, device)?, [1, 2, 2, 2]);
        let greedy = [
            Draw { temperature: 0.0, ..ALL },
            Draw { top_k: 0, ..ALL },
            Draw { top_p: 0.0, ..ALL },
        ];
        assert_eq!(tokens_of(&[-1., -0.0, 0.0], &greedy, device)?, [1; 3]);
        let quarters = [0.0, 0.25, 0.5, 1.0].map(|uniform| Draw { uniform, ..ALL });
        assert_eq!(tokens_of(&[7.0; 8192], &quarters, device)?, [0, 2047, 4095, 8191]);
        Ok(())
    });
}

#[test]
fn infinities_and_rows_that_fail_alone() {
    let draws = [0.0, 1.0]
        .map(|uniform| [1, 2, 500, 9999].map(|top_k| Draw { uniform, top_k, ..ALL }))
        .concat();
    on_every_target(|device| {
        for (dtype, vocabulary) in
            FLOATS.into_iter().flat_map(|t| [3, 31, 32, 33, 3000].map(|v| (t, v)))
        {
            let (last, mut rows) = (vocabulary - 1, vec![vec![-INF; vocabulary]; 6]);
            rows[0][1] = -6e4;
            rows[1].fill(f32::NAN);
            rows[2].fill(6e4);
            (rows[2][1], rows[2][last]) = (INF, INF);
            (rows[4][0], rows[4][last]) = (INF, -f32::NAN);
            rows[5][last] = 0.0;
            let logits = tensor(&rows.concat(), (6, vocabulary), dtype, device)?;
            for draw in &draws {
                let found = random_sample(&logits, &[*draw; 6])?.to_vec1::<u32>()?;
                assert_eq!(found, [1, NO_TOKEN, 1, NO_TOKEN, NO_TOKEN, last as u32], "{draw:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn extreme_temperatures() {
    on_every_target(|device| {
        let at = |temperature| {
            [0.01, 0.7, 0.76, 1.0].map(|uniform| Draw { uniform, temperature, ..ALL })
        };
        for tiny in [1e-45, 1e-38, 1e-30, 1e-10] {
            assert_eq!(tokens_of(&[1.0, 2.0, 1.999_999_9, -INF], &at(tiny), device)?, [1; 4]);
            assert_eq!(tokens_of(&[3e38, -3e38, 3e38], &at(tiny), device)?, [0, 2, 2, 2]);
        }
        // In both, the gap is one temperature, so the better token has 0.731.
        assert_eq!(tokens_of(&[0.0, 2e-38], &at(2e-38), device)?, [1, 1, 0, 0]);
        assert_eq!(
            tokens_of(&[-f32::MAX / 2.0, f32::MAX / 2.0], &at(f32::MAX), device)?,
            [1, 1, 0, 0]
        );
        assert_eq!(tokens_of(&[1.0, 3.0, -INF, 2.0], &at(f32::MAX), device)?, [1, 0, 0, 0]);
        Ok(())
    });
}

#[test]
fn refusals_name_the_argument() {
    on_every_device(|device| {
        let logits = normal((2, 5), DType::F32, 1, device)?;
        let with = |draw| random_sample(&logits, &[ALL, draw]);
        for bad in [f32::NAN, -0.5, 1.5] {
            assert_refused(
                with(Draw { uniform: bad, ..ALL }),
                &["random_sample", "draws[1].uniform", &format!("{bad:?}")],
            );
            assert_refused(with(Draw { top_p: bad, ..ALL }), &["draws[1].top_p", "0 to 1"]);
        }
        for temperature in [f32::NAN, -1.0, INF] {
            assert_refused(with(Draw { temperature, ..ALL }), &["draws[1].temperature"]);
        }
        assert_refused(random_sample(&logits, &[ALL]), &["`logits`", "[2, 5]", "one row per draw"]);
        assert_refused(random_sample(&logits.get(0)?, &[ALL; 2]), &["`logits`", "[5]"]);
        assert_refused(random_sample(&logits.unsqueeze(0)?, &[ALL]), &["`logits`", "[1, 2, 5]"]);
        assert_refused(
            random_sample(&logits.narrow(1, 0, 0)?, &[ALL; 2]),
            &["`logits`", "vocabulary of 1"],
        );
        let vast = logits.narrow(1, 0, 1)?.broadcast_as((2, 1 << 24))?;
        assert_refused(random_sample(&vast, &[ALL; 2]), &["`logits`", "16777215"]);
        assert_refused(
            random_sample(&Tensor::zeros(5, DType::U32, device)?, &[ALL]),
            &["`logits`", "U32"],
        );
        Ok(())
    });
}
