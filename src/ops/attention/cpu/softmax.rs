//! Softmax that meets a row's scores a tile at a time, in powers of two.

use std::ops::Range;

use crate::simd::math::{exp2, tanh};
use crate::simd::row::{Row, RowMut, fold_spans, for_each_span, for_each_span_rolled, in_place};
use crate::simd::{Float, MAX_LANES, Simd};

/// One bit of a mask for each.
pub(super) const TILE_KEYS: usize = u64::BITS as usize;

/// For each row, the sums of its weighted values and of its weights, which are relative to its highest
/// score so far. A row holds the former padded to whole vectors, a vector of the latter, and that score.
pub(super) struct Sums<'a> {
    floats: &'a mut [f32],
    head_dim: usize,
}

impl<'a> Sums<'a> {
    pub(super) fn stride(head_dim: usize) -> usize {
        head_dim.next_multiple_of(MAX_LANES) + 2 * MAX_LANES
    }

    pub(super) fn new(floats: &'a mut [f32], head_dim: usize) -> Self {
        Self { floats, head_dim }
    }

    /// The sums over no keys.
    pub(super) fn empty(floats: &'a mut [f32], head_dim: usize) -> Self {
        floats.fill(0.0);
        let mut sums = Self::new(floats, head_dim);
        sums.each_row().for_each(|(_, max)| *max = f32::NEG_INFINITY);
        sums
    }

    pub(super) fn rows(&mut self, rows: Range<usize>) -> Sums<'_> {
        let stride = Self::stride(self.head_dim);
        Sums::new(&mut self.floats[rows.start * stride..rows.end * stride], self.head_dim)
    }

    /// The weighted values, and the stride of their rows.
    pub(super) fn values(&mut self) -> (&mut [f32], usize) {
        (self.floats, Self::stride(self.head_dim))
    }

    /// Both kinds of sum, and the highest score.
    #[inline(always)]
    fn each_row(&mut self) -> impl Iterator<Item = (&mut [f32], &mut f32)> {
        self.floats.chunks_exact_mut(Self::stride(self.head_dim)).map(
            #[inline(always)]
            |row| {
                let (sums, max) = row.split_at_mut(row.len() - MAX_LANES);
                (sums, &mut max[0])
            },
        )
    }

    /// Turns each row's tile of scores into weights, and counts those. Hidden scores may hold anything.
    pub(super) fn weigh<S: Simd>(&mut self, simd: S, scores: &mut [f32], visible: u64) {
        let (tiles, _) = scores.as_chunks_mut::<TILE_KEYS>();
        for hidden in runs_of_ones(!visible) {
            tiles.iter_mut().for_each(|tile| tile[hidden.clone()].fill(f32::NEG_INFINITY));
        }
        simd.vectorize(
            #[inline(always)]
            || {
                for ((sums, max), tile) in self.each_row().zip(tiles) {
                    weigh_row(simd, tile, sums, max);
                }
            },
        );
    }

    /// Adds the sums of the same rows over other keys.
    pub(super) fn merge<S: Simd>(&mut self, simd: S, other: &Sums<'_>) {
        let others = other.floats.chunks_exact(Self::stride(other.head_dim));
        simd.vectorize(
            #[inline(always)]
            || {
                for ((sums, max), other) in self.each_row().zip(others) {
                    let (other_max, other) = (other[sums.len()], Row::new(&other[..sums.len()]));
                    let old_max = std::mem::replace(max, max.max(other_max));
                    let factor = exp2(simd, simd.splat(old_max - shift(*max)));
                    let other_factor = exp2(simd, simd.splat(other_max - shift(*max)));
                    let (sums, merged) = in_place(sums);
                    merged.combine_from(
                        simd,
                        [sums, other],
                        #[inline(always)]
                        |own, other| simd.mul_add(own, factor, simd.mul(other, other_factor)),
                    );
                }
            },
        );
    }

    /// Stores a row's result times `scale`, which is zeros if all its scores were `-inf`. The sink is one more
    /// score, without a value.
    pub(super) fn store_average<S: Simd, T: Float>(
        &self,
        simd: S,
        row: usize,
        sink: f32,
        scale: f32,
        out: RowMut<'_, T>,
    ) {
        let stride = Self::stride(self.head_dim);
        let (values, weights) = self.floats[row * stride..].split_at(stride - 2 * MAX_LANES);
        let total: f32 = weights[..S::LANES].iter().sum();
        let max = weights[MAX_LANES];
        let sink_weight = if sink == f32::NEG_INFINITY { 0.0 } else { (sink - max).exp2() };
        let factor = if total == 0.0 { 0.0 } else { scale / (total + sink_weight) };
        simd.vectorize(
            #[inline(always)]
            || {
                out.map_from(
                    simd,
                    Row::new(&values[..self.head_dim]),
                    // Adding zero clears the sign of a zero, as a merge with empty sums would.
                    #[inline(always)]
                    |sum| simd.mul(simd.add(sum, simd.splat(0.0)), simd.splat(factor)),
                )
            },
        );
    }
}

/// Shifting scores of `-inf` by their maximum would make them NaN. Unshifted, they weigh nothing.
#[inline(always)]
fn shift(max: f32) -> f32 {
    if max == f32::NEG_INFINITY { 0.0 } else { max }
}

/// The maximum may miss a NaN, which reaches the sums anyway.
#[inline(always)]
fn weigh_row<S: Simd>(simd: S, tile: &mut [f32; TILE_KEYS], sums: &mut [f32], max: &mut f32) {
    let (scores, weights) = in_place(tile);
    let tile_max = simd.max_lanes(fold_spans::<S, _>(
        TILE_KEYS,
        simd.splat(f32::NEG_INFINITY),
        #[inline(always)]
        |max, span| simd.max(max, scores.load(simd, span)),
        #[inline(always)]
        |a, b| simd.max(a, b),
    ));
    if tile_max > *max {
        let factor = exp2(simd, simd.splat(std::mem::replace(max, tile_max) - tile_max));
        let (sums, rescaled) = in_place(sums);
        rescaled.map_from(
            simd,
            sums,
            #[inline(always)]
            |sum| simd.mul(sum, factor),
        );
    }
    let (shift, mut total) = (simd.splat(shift(*max)), simd.splat(0.0));
    for_each_span::<S>(
        TILE_KEYS,
        #[inline(always)]
        |span| {
            let weight = exp2(simd, simd.sub(scores.load(simd, span), shift));
            weights.store(simd, span, weight);
            total = simd.add(total, weight);
        },
    );
    let at = sums.len() - MAX_LANES;
    let (earlier, all) = in_place(&mut sums[at..][..S::LANES]);
    all.map_from(
        simd,
        earlier,
        #[inline(always)]
        |earlier| simd.add(earlier, total),
    );
}

/// Replaces each score by `factor` times its `tanh`.
pub(super) fn cap<S: Simd>(simd: S, scores: &mut [f32], factor: f32) {
    simd.vectorize(
        #[inline(always)]
        || {
            let (scores, capped) = in_place(scores);
            for_each_span_rolled::<S>(
                scores.len(),
                #[inline(always)]
                |span| {
                    capped.store(
                        simd,
                        span,
                        simd.mul(tanh(simd, scores.load(simd, span)), simd.splat(factor)),
                    )
                },
            );
        },
    );
}

/// The stretches of set bits, lowest first.
#[inline(always)]
pub(super) fn runs_of_ones(mut bits: u64) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = (bits != 0).then(|| bits.trailing_zeros())?;
        let end = start + (bits >> start).trailing_ones();
        bits &= u64::MAX.unbounded_shl(end);
        Some(start as usize..end as usize)
    })
}
