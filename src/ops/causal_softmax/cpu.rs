//! Three passes over the visible part of a row: the maximum, the exponentials and their sum, and
//! the scaling.

use std::f32::consts::LOG2_E;

use candle_core::{D, Result};

use crate::backend::cpu::{Input, Output, RowKernel, map_rows, with_float};
use crate::simd::math::exp2;
use crate::simd::row::{Row, RowMut, fold_spans, for_each_span};
use crate::simd::{Float, Simd};

/// Exponentials wait in f32 on the stack, so that the result is rounded once. A longer row keeps its
/// last tile there, and computes the others twice.
const CHUNK_COLUMNS: usize = 4096;

#[repr(align(64))]
struct Tile([f32; CHUNK_COLUMNS]);

pub(super) fn run(out: &Output<'_>, x: &Input<'_>) -> Result<()> {
    let kernel = Softmax { rows: x.layout().dim(D::Minus2)? };
    with_float!(x.dtype(), T => map_rows::<T, _>(&kernel, out, x))
}

struct Softmax {
    /// In each matrix.
    rows: usize,
}

impl<T: Float> RowKernel<T> for Softmax {
    type Scratch = Tile;
    const WORK_PER_ELEMENT: usize = 8;

    #[inline(always)]
    fn scratch() -> Tile {
        Tile([0.0; CHUNK_COLUMNS])
    }

    #[inline(always)]
    fn row<S: Simd>(
        &self,
        simd: S,
        tile: &mut Tile,
        index: usize,
        x: Row<'_, T>,
        out: RowMut<'_, T>,
    ) {
        let hidden = self.rows - 1 - index % self.rows;
        let visible = x.len() - hidden;
        let x = x.part(0, visible);

        // Shifting a row of `-inf` by its maximum would make it NaN. Unshifted, it sums to zero.
        let max = maximum(simd, x);
        let shift = simd.splat(if max == f32::NEG_INFINITY { 0.0 } else { max });

        // Tiles are cut from the end, so that the one that stays is full.
        let kept_start = visible.saturating_sub(CHUNK_COLUMNS);
        let mut sum = 0f64;
        let mut start = 0;
        while start < visible {
            let end =
                if start < kept_start { kept_start.min(start + CHUNK_COLUMNS) } else { visible };
            sum += f64::from(exponentials(simd, x.part(start, end - start), shift, tile));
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
        let kept = Row::new(&tile.0[..visible - kept_start]);
        let kept_out = out.part(kept_start, kept.len());
        for_each_span::<S>(
            kept.len(),
            #[inline(always)]
            |span| kept_out.store(simd, span, simd.mul(kept.load(simd, span), factor)),
        );
        out.part(visible, hidden).fill_zero();
    }
}

/// A NaN may be missed here. It reaches the sum anyway, and from there the whole row.
#[inline(always)]
fn maximum<S: Simd, T: Float>(simd: S, x: Row<'_, T>) -> f32 {
    simd.max_lanes(fold_spans::<S, _>(
        x.len(),
        simd.splat(f32::NEG_INFINITY),
        #[inline(always)]
        |max, span| simd.max(max, x.load_or(simd, span, T::NEG_INFINITY)),
        #[inline(always)]
        |a, b| simd.max(a, b),
    ))
}

/// Writes `exp(x - shift)` to the start of `tile`, and returns the sum.
#[inline(always)]
fn exponentials<S: Simd, T: Float>(
    simd: S,
    x: Row<'_, T>,
    shift: S::Vector,
    tile: &mut Tile,
) -> f32 {
    let tile = RowMut::new(&mut tile.0[..x.len()]);
    simd.sum_lanes(fold_spans::<S, _>(
        x.len(),
        simd.splat(0.0),
        #[inline(always)]
        |sum, span| {
            let value = shifted_exp(simd, x.load_or(simd, span, T::NEG_INFINITY), shift);
            tile.store(simd, span, value);
            simd.add(sum, value)
        },
        #[inline(always)]
        |a, b| simd.add(a, b),
    ))
}

/// Subtracting before scaling keeps the precision of scores that are large but close together.
#[inline(always)]
fn shifted_exp<S: Simd>(simd: S, x: S::Vector, shift: S::Vector) -> S::Vector {
    exp2(simd, simd.mul(simd.sub(x, shift), simd.splat(LOG2_E)))
}
