//! Causal softmax on the CPU. One thread takes a whole row, and makes three passes over its visible
//! part: for the maximum, for the exponentials and their sum, and for the scaling.
//!
//! ```text
//! 0                  kept_start                  visible
//! [ computed twice   | kept in the f32 chunk     | hidden, set to zero ]
//! ```

use std::f32::consts::LOG2_E;

use candle_core::{D, Result};

use crate::backend::cpu::{Input, Output, RowKernel, map_rows, with_float};
use crate::simd::math::exp2;
use crate::simd::row::{Row, RowMut, fold_spans, for_each_span};
use crate::simd::{Float, Simd};

/// The most exponentials that wait on the stack for their sum. They wait in f32, so that the result
/// is rounded only once. A longer row keeps its last chunk there, and computes the exponentials of
/// the other chunks twice.
const CHUNK_COLUMNS: usize = 4096;

#[repr(align(64))]
struct Chunk([f32; CHUNK_COLUMNS]);

pub(super) fn run(out: &Output<'_>, x: &Input<'_>) -> Result<()> {
    let kernel = Softmax { rows: x.layout().dim(D::Minus2)? };
    with_float!(x.dtype(), T => map_rows::<T, _>(&kernel, out, x))
}

struct Softmax {
    /// The number of rows in each matrix of scores.
    rows: usize,
}

impl<T: Float> RowKernel<T> for Softmax {
    type Scratch = Chunk;
    const WORK_PER_ELEMENT: usize = 8;

    #[inline(always)]
    fn scratch() -> Chunk {
        Chunk([0.0; CHUNK_COLUMNS])
    }

    #[inline(always)]
    fn row<S: Simd>(
        &self,
        simd: S,
        chunk: &mut Chunk,
        index: usize,
        x: Row<'_, T>,
        out: RowMut<'_, T>,
    ) {
        let hidden = self.rows - 1 - index % self.rows;
        let visible = x.len() - hidden;
        let x = x.part(0, visible);

        // Subtracting the maximum from a row that is all `-inf` would make it NaN. Such a row is
        // left unshifted, so its exponentials sum to zero.
        let max = maximum(simd, x);
        let shift = simd.splat(if max == f32::NEG_INFINITY { 0.0 } else { max });

        // The last chunk is measured from the end of the row, so that the chunk that is kept is as
        // full as it can be.
        let kept_start = visible.saturating_sub(CHUNK_COLUMNS);
        let mut sum = 0f64;
        let mut start = 0;
        while start < visible {
            let end =
                if start < kept_start { kept_start.min(start + CHUNK_COLUMNS) } else { visible };
            sum += f64::from(exponentials(simd, x.part(start, end - start), shift, chunk));
            start = end;
        }
        let factor = simd.splat(if sum == 0.0 { 0.0 } else { 1.0 / sum as f32 });

        let (early, early_out) = (x.part(0, kept_start), out.part(0, kept_start));
        for_each_span::<S>(
            kept_start,
            #[inline(always)]
            |span| {
                let value = shifted_exp(simd, early.load(simd, span), shift);
                early_out.store(simd, span, simd.mul(value, factor));
            },
        );
        let kept = Row::new(&chunk.0[..visible - kept_start]);
        let kept_out = out.part(kept_start, kept.len());
        for_each_span::<S>(
            kept.len(),
            #[inline(always)]
            |span| kept_out.store(simd, span, simd.mul(kept.load(simd, span), factor)),
        );
        out.part(visible, hidden).fill_zero();
    }
}

/// Returns the maximum of `x`. It may miss a NaN, which is harmless: the NaN reaches the sum
/// anyway, and from there the whole row.
#[inline(always)]
fn maximum<S: Simd, T: Float>(simd: S, x: Row<'_, T>) -> f32 {
    simd.reduce_max(fold_spans::<S, _>(
        x.len(),
        simd.splat(f32::NEG_INFINITY),
        #[inline(always)]
        |max, span| simd.max(max, x.load_or(simd, span, T::NEG_INFINITY)),
        #[inline(always)]
        |a, b| simd.max(a, b),
    ))
}

/// Writes `exp(x - shift)` to the start of `chunk`, and returns the sum.
#[inline(always)]
fn exponentials<S: Simd, T: Float>(
    simd: S,
    x: Row<'_, T>,
    shift: S::Vector,
    chunk: &mut Chunk,
) -> f32 {
    let chunk = RowMut::new(&mut chunk.0[..x.len()]);
    simd.reduce_sum(fold_spans::<S, _>(
        x.len(),
        simd.splat(0.0),
        #[inline(always)]
        |sum, span| {
            let value = shifted_exp(simd, x.load_or(simd, span, T::NEG_INFINITY), shift);
            chunk.store(simd, span, value);
            simd.add(sum, value)
        },
        #[inline(always)]
        |a, b| simd.add(a, b),
    ))
}

/// Returns `exp(x - shift)`. Subtracting before multiplying by `log2(e)` keeps the precision of
/// scores that are large but close together.
#[inline(always)]
fn shifted_exp<S: Simd>(simd: S, x: S::Vector, shift: S::Vector) -> S::Vector {
    exp2(simd, simd.mul(simd.sub(x, shift), simd.splat(LOG2_E)))
}
