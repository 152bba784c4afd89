//! Two passes over a row: the sum of squares, then the scaling, which finds the row in cache.

use candle_core::{Result, WithDType};

use crate::backend::cpu::{Input, InputRows, NewOutput, Output, RowKernel, map_rows, with_float};
use crate::simd::row::{Row, RowMut, fold_spans, for_each_span};
use crate::simd::{Float, Simd};

/// Squares are summed in blocks of this many vectors, so that rounding errors do not pile up in
/// a long row.
const VECTORS_PER_BLOCK: usize = 256;
/// The length from which aligned stores repay a partial vector at each end of a row.
const ALIGNED_FROM: usize = 1024;

/// # Safety
/// The weight is apart from the output.
pub(super) unsafe fn run(
    out: &Output<'_>,
    x: &Input<'_>,
    weight: &Input<'_>,
    eps: f32,
) -> Result<()> {
    with_float!(x.dtype(), T => with_float!(weight.dtype(), W => {
        // SAFETY: the caller's promise.
        let weight = unsafe { weight.rows::<W>() };
        map_rows::<T, _>(&Normalize { weight, eps }, out, x)
    }))
}

/// `out` has twice as many rows as `x`.
pub(super) fn add_and_run(out: &NewOutput<'_>, inputs: &[Input<'_>], eps: f32) -> Result<()> {
    let (x, residual, weight) = (&inputs[0], &inputs[1], &inputs[2]);
    let to_sum = x.layout().shape().elem_count();
    with_float!(x.dtype(), T => with_float!(weight.dtype(), W => {
        residual.expect::<T>()?;
        // SAFETY: the output is new.
        let (residual, weight) = unsafe { (residual.rows::<T>(), weight.rows::<W>()) };
        map_rows(&AddFirst { residual, out, to_sum, normalize: Normalize { weight, eps } }, out, x)
    }))
}

struct AddFirst<'a, T, W> {
    residual: InputRows<'a, T>,
    out: &'a NewOutput<'a>,
    /// From a row of the output to its sum.
    to_sum: usize,
    normalize: Normalize<'a, W>,
}

impl<T: Float + WithDType, W: Float> RowKernel<T> for AddFirst<'_, T, W> {
    type Scratch = ();
    const WORK_PER_ELEMENT: usize = 8;

    fn scratch() {}

    #[inline(always)]
    fn row<S: Simd>(&self, simd: S, _: &mut (), index: usize, x: Row<'_, T>, out: RowMut<'_, T>) {
        // SAFETY: the output is new, and only this row's thread touches its sum.
        let sum = unsafe { self.out.elements(self.to_sum + index * x.len(), x.len()) };
        sum.combine_from(
            simd,
            [x, self.residual.get(index)],
            #[inline(always)]
            |x, residual| simd.add(x, residual),
        );
        // SAFETY: all of it has just been stored.
        let sum = unsafe { sum.written() };
        self.normalize.row(simd, &mut (), index, sum, out);
    }
}

struct Normalize<'a, W> {
    weight: InputRows<'a, W>,
    eps: f32,
}

impl<T: Float, W: Float> RowKernel<T> for Normalize<'_, W> {
    type Scratch = ();
    const WORK_PER_ELEMENT: usize = 4;

    fn scratch() {}

    #[inline(always)]
    fn row<S: Simd>(&self, simd: S, _: &mut (), _: usize, x: Row<'_, T>, out: RowMut<'_, T>) {
        normalize(simd, x, self.weight.get(0), self.eps, out);
    }
}

/// Out of line, so that each pair of dtypes is compiled twice in all: with strides, and without.
#[inline(never)]
fn normalize<S: Simd, T: Float, W: Float>(
    simd: S,
    x: Row<'_, T>,
    weight: Row<'_, W>,
    eps: f32,
    out: RowMut<'_, T>,
) {
    simd.vectorize(
        #[inline(always)]
        move || match (x.dense(), weight.dense(), out.dense()) {
            (Some(x), Some(weight), Some(out)) => {
                let factor = factor(simd, x, eps);
                // A store that straddles two cache lines costs twice, so a long row is cut where one starts.
                let cut = if x.len() >= ALIGNED_FROM { out.before_cache_line() } else { 0 };
                for (start, len) in [(0, cut), (cut, x.len() - cut)] {
                    scale(
                        simd,
                        x.part(start, len),
                        factor,
                        weight.part(start, len),
                        out.part(start, len),
                    );
                }
            }
            _ => scale(simd, x, factor(simd, x, eps), weight, out),
        },
    );
}

#[inline(always)]
fn factor<S: Simd, T: Float>(simd: S, x: Row<'_, T>, eps: f32) -> f32 {
    1.0 / (sum_of_squares(simd, x) / x.len() as f32 + eps).sqrt()
}

#[inline(always)]
fn sum_of_squares<S: Simd, T: Float>(simd: S, x: Row<'_, T>) -> f32 {
    let block_len = VECTORS_PER_BLOCK * S::LANES;
    let mut total = 0f64;
    for start in (0..x.len()).step_by(block_len) {
        let block = x.part(start, block_len.min(x.len() - start));
        let squares = fold_spans::<S, _>(
            block.len(),
            simd.splat(0.0),
            #[inline(always)]
            |sum, span| {
                let value = block.load(simd, span);
                simd.mul_add(value, value, sum)
            },
            #[inline(always)]
            |a, b| simd.add(a, b),
        );
        total += f64::from(simd.sum_lanes(squares));
    }
    total as f32
}

/// The three rows have one length.
#[inline(always)]
fn scale<S: Simd, T: Float, W: Float>(
    simd: S,
    x: Row<'_, T>,
    factor: f32,
    weight: Row<'_, W>,
    out: RowMut<'_, T>,
) {
    let factor = simd.splat(factor);
    let mut done = 0;
    if let (Some(x), Some(weight), Some(out)) =
        (x.bf16_pairs(), weight.bf16_pairs(), out.bf16_pairs())
    {
        for_each_span::<S>(
            x.len(),
            #[inline(always)]
            |span| {
                let [x_low, x_high] = simd.unpack_bf16(x.load(simd, span));
                let [low, high] = simd.unpack_bf16(weight.load(simd, span));
                let low = simd.mul(simd.mul(x_low, factor), low);
                let high = simd.mul(simd.mul(x_high, factor), high);
                out.store(simd, span, simd.pack_bf16(low, high));
            },
        );
        done = 2 * x.len();
    }
    let rest = x.len() - done;
    let (x, weight, out) = (x.part(done, rest), weight.part(done, rest), out.part(done, rest));
    for_each_span::<S>(
        rest,
        #[inline(always)]
        |span| {
            let normalized = simd.mul(x.load(simd, span), factor);
            out.store(simd, span, simd.mul(normalized, weight.load(simd, span)));
        },
    );
}
