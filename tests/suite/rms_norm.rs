use candle_core::{DType, Device, Result, Tensor};
use candle_decode::{add_rms_norm, rms_norm, rms_norm_into};
use proptest::prelude::*;

use crate::support::data::{Expected, assert_close, normal, normal_values, tensor, values};
use crate::support::rows::{RowsCase, Sharing, assert_both_forms, bits};
use crate::support::views::View;
use crate::support::{FLOATS, assert_refused, for_all, on_every_device, on_every_target};

const EPS: f32 = 1e-5;

fn reference(x: &Tensor, weight: &Tensor) -> Result<Vec<f64>> {
    let weight = values(weight)?;
    let mut result = Vec::new();
    for row in values(x)?.chunks(weight.len()) {
        let mean_square = row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64;
        result.extend(
            row.iter().zip(&weight).map(|(x, w)| x / (mean_square + f64::from(EPS)).sqrt() * w),
        );
    }
    Ok(result)
}

fn check(x: &Tensor, out: &Tensor, weight: &Tensor) -> Result<()> {
    let expected = reference(x, weight)?;
    assert_both_forms(
        out,
        &expected,
        || rms_norm(x, weight, EPS),
        || rms_norm_into(out, x, weight, EPS),
    )
}

#[test]
fn reference_cases_match_f64_and_candle() {
    let cases: [(&[usize], Option<&[usize]>); 3] =
        [(&[1, 4], None), (&[16, 2048], None), (&[16, 2048], Some(&[4096, 1]))];
    on_every_target(|device| {
        for (dims, strides) in cases {
            for (dtype, weight_dtype) in FLOATS.into_iter().flat_map(|a| FLOATS.map(|b| (a, b))) {
                let (x, out) =
                    RowsCase::strided(dims, strides, dtype, Sharing::Separate).tensors(device)?;
                let weight = normal(dims[1], weight_dtype, 3, device)?;
                check(&x, &out, &weight)?;
                let exact =
                    |t: &Tensor| t.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.contiguous();
                assert_close(
                    &out,
                    &values(&candle_nn::ops::rms_norm(&exact(&x)?, &exact(&weight)?, EPS)?)?,
                )?;
            }
        }
        Ok(())
    });
}

#[test]
fn any_views_and_sharing() {
    on_every_target(|device| {
        let cases = (RowsCase::any(1), View::any(1), prop::sample::select(&FLOATS[..]), 0..4);
        for_all(200, cases, |(case, weight_view, weight_dtype, weight_kind)| {
            let (x, out) = case.tensors(device)?;
            let columns = case.dims[case.dims.len() - 1];
            let weight = match weight_kind {
                0 => (1..out.rank()).try_fold(out.clone(), |view, _| view.get(0))?,
                1 => normal(1, weight_dtype, 3, device)?.broadcast_as(columns)?,
                _ => weight_view.make(&[columns], |room| normal(room, weight_dtype, 3, device))?,
            };
            check(&x, &out, &weight)
        })
    });
}

#[test]
fn many_dimensions_that_do_not_merge() {
    on_every_target(|device| {
        let x = normal(vec![2, 3, 2, 2, 3, 2, 5], DType::F16, 1, device)?
            .permute(vec![5, 4, 3, 2, 1, 0, 6])?;
        check(&x, &x.zeros_like()?, &normal(5, DType::F32, 2, device)?)
    });
}

#[test]
fn long_rows_with_outliers() {
    on_every_target(|device| {
        for columns in [1023, 1024, 1025, 4095, 4096, 4097, 8192, 8200, 16_384, 16_385, 70_000] {
            let mut data = normal_values(2 * columns, 1.0, 4);
            (data[columns - 1], data[columns]) = (300.0, -300.0);
            for dtype in FLOATS {
                let x = tensor(&data, (2, columns), dtype, device)?;
                check(&x, &x, &normal(columns, dtype, 5, device)?)?;
            }
        }
        Ok(())
    });
}

#[test]
fn squares_that_overflow_f16() {
    on_every_target(|device| {
        for columns in [31, 32, 33, 4096] {
            let x = tensor(&vec![400.0; columns], columns, DType::F16, device)?;
            let weight = tensor(&vec![1.0; columns], columns, DType::F16, device)?;
            assert_eq!(values(&rms_norm(&x, &weight, EPS)?)?, vec![1.0; columns]);
        }
        Ok(())
    });
}

#[test]
fn zeros_stay_zero_and_nan_stays_in_its_row() {
    on_every_target(|device| {
        for dtype in FLOATS {
            let x = tensor(&[0., 0., f32::NAN, 1., 3., 4.], (3, 2), dtype, device)?;
            check(&x, &x, &normal(2, dtype, 1, device)?)?;
        }
        Ok(())
    });
}

#[test]
fn refusals_name_the_argument_and_write_nothing() {
    on_every_device(|device| {
        let (x, out) =
            (normal((2, 4), DType::F32, 1, device)?, normal((2, 4), DType::F32, 2, device)?);
        let (weight, before) = (normal(4, DType::F32, 3, device)?, Expected::unchanged(&out)?);
        let integers = Tensor::zeros((2, 4), DType::U32, device)?;
        for eps in [-1.0, f32::NAN, f32::INFINITY] {
            assert_refused(rms_norm(&x, &weight, eps), &["rms_norm", "`eps`", &format!("{eps:?}")]);
            assert_refused(rms_norm_into(&out, &x, &weight, eps), &["rms_norm_into", "`eps`"]);
        }
        assert_refused(
            rms_norm_into(&out, &x, &weight.narrow(0, 0, 3)?, EPS),
            &["`weight`", "[3]", "[4]"],
        );
        assert_refused(rms_norm_into(&out, &x, &x, EPS), &["`weight`", "[2, 4]"]);
        assert_refused(rms_norm_into(&out, &x, &integers.get(0)?, EPS), &["`weight`", "U32"]);
        assert_refused(rms_norm(&integers, &weight, EPS), &["`x`", "U32", "F32, F16 or BF16"]);
        assert_refused(rms_norm(&weight.get(0)?, &weight, EPS), &["`x`", "[]"]);
        assert_refused(rms_norm_into(&out.t()?, &x, &weight, EPS), &["`out`", "[4, 2]", "[2, 4]"]);
        assert_refused(rms_norm_into(&integers, &x, &weight, EPS), &["`out`", "U32", "F32"]);
        assert_refused(
            rms_norm_into(&out.get(0)?.broadcast_as((2, 4))?, &x, &weight, EPS),
            &["`out`", "repeats"],
        );
        before.assert()
    });
}

#[test]
fn adding_first_has_the_bits_of_two_calls_in_any_views() {
    on_every_target(|device| {
        let check = |x: &Tensor, residual: &Tensor, weight_dtype| {
            let weight = normal(x.dim(candle_core::D::Minus1)?, weight_dtype, 3, device)?;
            let exact =
                values(x)?.into_iter().zip(values(residual)?).map(|(a, b)| a as f32 + b as f32);
            let expected = tensor(&exact.collect::<Vec<_>>(), x.dims(), x.dtype(), device)?;
            let (sum, normed) = add_rms_norm(x, residual, &weight, 1e-5)?;
            assert_eq!((sum.dims(), normed.dims()), (x.dims(), x.dims()));
            assert!(bits(&sum)? == bits(&expected)?);
            assert!(bits(&normed)? == bits(&rms_norm(&expected, &weight, 1e-5)?)?);
            Ok(())
        };
        for (dtype, weight_dtype) in FLOATS.into_iter().zip(FLOATS.into_iter().rev()) {
            let long = normal((2, 3, 17_001), dtype, 1, device)?;
            check(&long.get(0)?, &long.get(1)?, weight_dtype)?;
        }
        for_all(
            48,
            (RowsCase::any(1), proptest::sample::select(&FLOATS[..])),
            |(case, weight_dtype)| {
                let (x, residual) = case.tensors(device)?;
                check(&x, &residual, weight_dtype)
            },
        )
    });
}

#[test]
fn a_residual_whose_squares_overflow_f16() {
    on_every_target(|device| {
        let x = tensor(&[200.0; 100], 100, DType::F16, device)?;
        let weight = tensor(&[1.0; 100], 100, DType::F16, device)?;
        let (sum, normed) = add_rms_norm(&x, &x, &weight, 1e-5)?;
        assert_eq!((values(&sum)?, values(&normed)?), (vec![400.0; 100], vec![1.0; 100]));
        assert_refused(
            add_rms_norm(&x, &x.unsqueeze(0)?, &weight, 1e-5),
            &["add_rms_norm", "`residual`", "[1, 100]"],
        );
        assert_refused(add_rms_norm(&x, &x, &weight, -1.0), &["add_rms_norm", "`eps`"]);
        Ok(())
    });
}
