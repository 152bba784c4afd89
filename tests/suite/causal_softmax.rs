use candle_core::{D, DType, Device, Result, Tensor};
use candle_decode::{causal_softmax, causal_softmax_into};

use crate::support::data::{Expected, assert_close, normal, normal_values, tensor, values};
use crate::support::rows::{RowsCase, Sharing, assert_both_forms};
use crate::support::{FLOATS, assert_refused, for_all, on_every_device, on_every_target};

const INF: f32 = f32::INFINITY;

fn reference(x: &Tensor) -> Result<Vec<f64>> {
    let (rows, columns) = (x.dim(D::Minus2)?, x.dim(D::Minus1)?);
    let mut result = Vec::new();
    for (index, row) in values(x)?.chunks(columns).enumerate() {
        let visible = &row[..=columns - rows + index % rows];
        if visible.iter().any(|&x| x != f64::NEG_INFINITY) {
            let max = visible.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let sum: f64 = visible.iter().map(|x| (x - max).exp()).sum();
            result.extend(visible.iter().map(|x| (x - max).exp() / sum));
        }
        result.resize((index + 1) * columns, 0.0);
    }
    Ok(result)
}

fn with_candle(x: &Tensor) -> Result<Vec<f64>> {
    let (rows, columns) = (x.dim(D::Minus2)?, x.dim(D::Minus1)?);
    let mask =
        Tensor::tril2(columns, DType::F32, &Device::Cpu)?.narrow(0, columns - rows, rows)?.log()?;
    let masked = x.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.broadcast_add(&mask)?;
    values(&candle_nn::ops::softmax_last_dim(&masked)?)
}

fn check(x: &Tensor, out: &Tensor) -> Result<()> {
    assert_both_forms(out, &reference(x)?, || causal_softmax(x), || causal_softmax_into(out, x))
}

#[test]
fn reference_cases_match_f64_and_candle() {
    let cases: [(&[usize], Option<&[usize]>); 7] = [
        (&[3, 3], None),
        (&[32, 512], None),
        (&[32, 512], Some(&[1024, 1])),
        (&[32, 5, 5], None),
        (&[32, 20, 512], None),
        (&[32, 20, 512], Some(&[20480, 512, 1])),
        (&[28, 15, 15], None),
    ];
    on_every_target(|device| {
        for (dims, strides) in cases {
            for (dtype, sharing) in
                FLOATS.into_iter().flat_map(|t| [(t, Sharing::Separate), (t, Sharing::SameView)])
            {
                let (x, out) = RowsCase::strided(dims, strides, dtype, sharing).tensors(device)?;
                let expected = with_candle(&x)?;
                check(&x, &out)?;
                assert_close(&out, &expected)?;
            }
        }
        Ok(())
    });
}

#[test]
fn any_views_and_sharing() {
    on_every_target(|device| {
        for_all(200, RowsCase::any(2), |case| {
            case.tensors(device).and_then(|(x, out)| check(&x, &out))
        })
    });
}

#[test]
fn many_dimensions_that_do_not_merge() {
    on_every_target(|device| {
        let x = normal(vec![3, 3, 2, 2, 3, 2, 5], DType::F16, 1, device)?
            .permute(vec![5, 4, 3, 2, 1, 0, 6])?;
        check(&x, &x.zeros_like()?)
    });
}

#[test]
fn long_rows_and_large_scores() {
    on_every_target(|device| {
        for columns in [1023, 1024, 1025, 4095, 4096, 4098, 8192, 8194, 16_384, 16_385, 40_000] {
            for (dtype, centre) in [(DType::F32, 1e4), (DType::F16, -500.0), (DType::BF16, 0.0)] {
                let data: Vec<f32> =
                    normal_values(3 * columns, 3.0, 1).iter().map(|x| x + centre).collect();
                let x = tensor(&data, (3, columns), dtype, device)?;
                check(&x, &x)?;
            }
        }
        Ok(())
    });
}

#[test]
fn half_precision_sums_do_not_stall() {
    on_every_target(|device| {
        for dtype in FLOATS {
            let zeros = Tensor::zeros((1, 4096), dtype, device)?;
            assert_eq!(values(&causal_softmax(&zeros)?)?, [1.0 / 4096.0; 4096]);
        }
        Ok(())
    });
}

#[test]
fn special_values_stay_in_their_row() {
    on_every_target(|device| {
        for (dtype, columns) in
            FLOATS.into_iter().flat_map(|t| [7, 31, 32, 33, 200, 5000].map(|c| (t, c)))
        {
            for at in [0, columns / 2 - 3, columns - 7] {
                let mut data = normal_values(7 * columns, 1.0, 2);
                let mut rows: Vec<_> = data.chunks_mut(columns).collect();
                rows[0][columns - 6..].copy_from_slice(&[f32::NAN, INF, -INF, 6e4, f32::NAN, INF]);
                rows[1][..columns - 5].fill(-INF);
                rows[2][at] = f32::NAN;
                rows[3][at] = INF;
                rows[4].fill(-INF);
                rows[4][at] = f32::NAN;
                rows[5][at] = -INF;
                let x = tensor(&data, (7, columns), dtype, device)?;
                check(&x, &x)?;
                let found = values(&x)?;
                let nan_rows: Vec<bool> =
                    found.chunks(columns).map(|row| row[0].is_nan()).collect();
                assert_eq!(nan_rows, [false, false, true, true, true, false, false]);
                assert_eq!(found[columns..2 * columns], vec![0.0; columns]);
            }
        }
        Ok(())
    });
}

#[test]
fn refusals_name_the_argument_and_write_nothing() {
    on_every_device(|device| {
        let x = normal((3, 2), DType::F32, 1, device)?;
        let (before, wide) = (Expected::unchanged(&x)?, x.t()?);
        assert_refused(causal_softmax(&x), &["causal_softmax", "`x`", "[3, 2]", "rows <= columns"]);
        assert_refused(causal_softmax_into(&x, &x), &["causal_softmax_into", "`x`", "[3, 2]"]);
        assert_refused(causal_softmax(&x.get(0)?), &["`x`", "[2]"]);
        assert_refused(
            causal_softmax(&Tensor::zeros((2, 2), DType::F64, device)?),
            &["`x`", "F64"],
        );
        assert_refused(causal_softmax_into(&x, &wide), &["`out`", "[3, 2]", "[2, 3]"]);
        assert_refused(
            causal_softmax_into(&wide, &normal((2, 3), DType::F16, 1, device)?),
            &["`out`", "F16"],
        );
        assert_refused(
            causal_softmax_into(&wide.get(0)?.broadcast_as((2, 3))?, &wide),
            &["`out`", "repeats"],
        );
        before.assert()
    });
}
