//! The operators from rows to rows.

use std::f64::consts::PI;

use candle_core::{Device, Result, Tensor};
use candle_decode::{
    Rope, add_rms_norm, causal_softmax, causal_softmax_into, gelu_mul, rms_norm, rms_norm_into,
    silu_mul,
};

use crate::choices::Choices;
use crate::support::data::{
    assert_close, assert_close_sum, offsets, storage_bytes, tensor, values,
};
use crate::tensors::Tensors;

/// Now and then there are enough elements for the thread pool.
fn any_dims(c: &mut Choices, least_rank: usize) -> Vec<usize> {
    if c.one_in(64) {
        return vec![c.within(30..=70), c.within(500..=1100)];
    }
    let mut dims = c.list(least_rank - 1..=3, |c| c.pick(&[1, 2, 3, 1, 2, 5, 0]));
    dims.push(c.length(4200 / dims.iter().product::<usize>().max(1)));
    dims
}

/// `into` gives `expected` in a view like `x` and writes nothing else, or refuses one that repeats.
fn check_into(
    c: &mut Choices,
    mut tensors: Tensors,
    x: &Tensor,
    expected: &[f64],
    into: impl FnOnce(&Tensor) -> Result<()>,
) -> Result<()> {
    let out = tensors.view(c, x.dims(), x.dtype())?;
    let mut snapshot = tensors.snapshot()?;
    let outcome = into(&out);
    assert_eq!(outcome.is_ok(), tensors.are_writable(&[&out]), "{outcome:?}");
    if outcome.is_ok() {
        assert_close(&out, expected)?;
        let written = storage_bytes(&out)?;
        offsets(&out).into_iter().for_each(|at| snapshot.behind(&out).copy(at, &written, at));
    }
    snapshot.assert()
}

fn normed(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Vec<f64>> {
    let (x, weight) = (values(x)?, values(weight)?);
    let rows = x.chunks(weight.len()).flat_map(|row| {
        let mean_square = row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64;
        let divisor = (mean_square + f64::from(eps)).sqrt();
        row.iter().zip(&weight).map(move |(x, weight)| x / divisor * weight)
    });
    Ok(rows.collect())
}

pub fn norms(c: &mut Choices) -> Result<()> {
    let (mut tensors, dims, eps) = (Tensors::default(), any_dims(c, 1), c.pick(&[1e-5, 0.0, 3.0]));
    let x = tensors.floats(c, &dims)?;
    let weight = tensors.floats(c, &dims[dims.len() - 1..])?;
    if c.one_in(3) {
        let (residual, snapshot) = (tensors.view(c, &dims, x.dtype())?, tensors.snapshot()?);
        let (sum, result) = add_rms_norm(&x, &residual, &weight, eps)?;
        let sums = values(&x)?.into_iter().zip(values(&residual)?).map(|(x, other)| x + other);
        assert_close(&sum, &sums.collect::<Vec<_>>())?;
        assert_close(&result, &normed(&sum, &weight, eps)?)?;
        return snapshot.assert();
    }
    let expected = normed(&x, &weight, eps)?;
    assert_close(&rms_norm(&x, &weight, eps)?, &expected)?;
    check_into(c, tensors, &x, &expected, |out| rms_norm_into(out, &x, &weight, eps))
}

pub fn softmax(c: &mut Choices) -> Result<()> {
    let (mut tensors, mut dims) = (Tensors::default(), any_dims(c, 2));
    let (rank, rows) = (dims.len(), dims[dims.len() - 2]);
    let columns = dims[rank - 1].max(rows);
    dims[rank - 1] = columns;
    let mut x = tensors.floats(c, &dims)?;
    if x.elem_count() > 0 && c.one_in(4) {
        let mut scores: Vec<_> = values(&x)?.into_iter().map(|score| score as f32).collect();
        for _ in 0..c.within(1..=3) {
            let (first, run) = (c.within(0..=scores.len() - 1), c.length(200));
            let planted = c.pick(&[f32::NEG_INFINITY, f32::INFINITY, f32::NAN]);
            scores.iter_mut().skip(first).take(run).for_each(|score| *score = planted);
        }
        x = tensor(&scores, &dims[..], x.dtype(), &Device::Cpu)?;
    }
    let mut expected = Vec::new();
    for (index, row) in values(&x)?.chunks(columns).enumerate() {
        let visible = &row[..=columns - rows + index % rows];
        if visible.iter().any(|&score| score != f64::NEG_INFINITY) {
            let max = visible.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let sum: f64 = visible.iter().map(|score| (score - max).exp()).sum();
            expected.extend(visible.iter().map(|score| (score - max).exp() / sum));
        }
        expected.resize((index + 1) * columns, 0.0);
    }
    assert_close(&causal_softmax(&x)?, &expected)?;
    check_into(c, tensors, &x, &expected, |out| causal_softmax_into(out, &x))
}

pub fn gated(c: &mut Choices) -> Result<()> {
    let (mut tensors, dims, is_gelu) = (Tensors::default(), any_dims(c, 1), c.one_in(2));
    let gate = tensors.floats(c, &dims)?;
    let (up, snapshot) = (tensors.view(c, &dims, gate.dtype())?, tensors.snapshot()?);
    let found = if is_gelu { gelu_mul(&gate, &up) } else { silu_mul(&gate, &up) }?;
    let logit = |x: f64| if is_gelu { (8.0 / PI).sqrt() * (x + 0.044715 * x.powi(3)) } else { x };
    let pairs = values(&gate)?.into_iter().zip(values(&up)?);
    let expected: Vec<_> = pairs.map(|(x, up)| x / (1.0 + (-logit(x)).exp()) * up).collect();
    // Far down GELU's tail, rounding the exponent costs more than 1 part in 10⁵ of next to nothing.
    assert_close_sum(&found, &expected, 1e-10)?;
    snapshot.assert()
}

pub fn rope(c: &mut Choices) -> Result<()> {
    let (mut tensors, interleaved) = (Tensors::default(), c.one_in(2));
    let (rows, heads, pairs) = (c.within(1..=6), c.within(0..=4), c.length(130));
    let head_dim = 2 * pairs + c.pick(&[0, 0, 1, 7, 16, 19]);
    let positions = c.list(0..=5, |c| c.within(0..=rows - 1) as u32 + u32::from(c.one_in(32)));
    let cos = tensors.floats(c, &[rows, pairs])?;
    let sin = tensors.view(c, &[rows, pairs], cos.dtype())?;
    let (x, snapshot) =
        (tensors.floats(c, &[positions.len(), heads, head_dim])?, tensors.snapshot()?);
    let rope = if interleaved { Rope::interleaved(&cos, &sin) } else { Rope::halves(&cos, &sin) }?;
    let found = rope.apply(&x, &positions);
    assert_eq!(found.is_ok(), positions.iter().all(|&position| (position as usize) < rows));
    if let Ok(found) = found {
        let (mut expected, cos, sin) = (values(&x)?, values(&cos)?, values(&sin)?);
        let mut largest_term = 0f64;
        for (index, row) in expected.chunks_mut(head_dim).enumerate() {
            for pair in 0..pairs {
                let (a, b) =
                    if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
                let at = positions[index / heads] as usize * pairs + pair;
                largest_term = largest_term.max(row[a].hypot(row[b]) * cos[at].hypot(sin[at]));
                (row[a], row[b]) =
                    (row[a] * cos[at] - row[b] * sin[at], row[b] * cos[at] + row[a] * sin[at]);
            }
        }
        // One product is rounded to f32 before the two may cancel.
        assert_close_sum(&found, &expected, largest_term * f64::from(f32::EPSILON) * 1e5)?;
    }
    snapshot.assert()
}
