//! Online softmax, which takes a row's scores a tile at a time.
//!
//! Scores are in base 2, and a key's weight is `exp2(score - max)`, where `max` is the row's
//! maximum score so far. Whenever that maximum rises, the row's sums are rescaled to it.

use std::ops::Range;

use crate::simd::math::{exp2, tanh};
use crate::simd::row::{Row, RowMut, fold_spans, for_each_span, for_each_span_rolled, in_place};
use crate::simd::{Float, MAX_LANES, Simd};

/// The number of keys in a tile. Each has one bit of a `u64` visibility mask.
pub(super) const TILE_KEYS: usize = u64::BITS as usize;

/// The running sums of some rows, which are relative to each row's maximum score so far.
///
/// Each row is laid out as follows. The weights are summed lane by lane, and the lanes are added up
/// only when the result is stored.
///
/// ```text
/// [ sums of weighted values, padded | sums of weights | max score, padded ]
///   head_dim, rounded up to a         MAX_LANES         MAX_LANES
///   multiple of MAX_LANES
/// ```
pub(super) struct Sums<'a> {
    floats: &'a mut [f32],
    head_dim: usize,
}

impl<'a> Sums<'a> {
    /// The number of floats in one row.
    pub(super) fn stride(head_dim: usize) -> usize {
        head_dim.next_multiple_of(MAX_LANES) + 2 * MAX_LANES
    }

    /// Wraps `floats`, which already hold sums.
    pub(super) fn new(floats: &'a mut [f32], head_dim: usize) -> Self {
        Self { floats, head_dim }
    }

    /// Resets `floats` to the sums over no keys.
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

    /// Returns the sums of the weighted values as a matrix: its floats, and the stride of its rows.
    pub(super) fn values(&mut self) -> (&mut [f32], usize) {
        (self.floats, Self::stride(self.head_dim))
    }

    /// Yields each row's sums, of values and of weights together, and its maximum score.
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

    /// Turns each row's tile of scores into weights in place, and adds them to the row's sum of
    /// weights. A score whose bit in `visible` is clear may hold anything, and gets a weight of 0.
    pub(super) fn weigh<S: Simd>(&mut self, simd: S, scores: &mut [f32], visible: u64) {
        let (tiles, _) = scores.as_chunks_mut::<TILE_KEYS>();
        for hidden in ranges_of_ones(!visible) {
            tiles.iter_mut().for_each(|tile| tile[hidden.clone()].fill(f32::NEG_INFINITY));
        }
        simd.vectorize(
            #[inline(always)]
            || {
                for ((sums, max), tile) in self.each_row().zip(tiles) {
                    online_softmax_update(simd, tile, sums, max);
                }
            },
        );
    }

    /// Adds `other`, which holds the sums of the same rows over other keys. Both are first rescaled
    /// to the larger of their maximum scores.
    pub(super) fn merge<S: Simd>(&mut self, simd: S, other: &Sums<'_>) {
        let others = other.floats.chunks_exact(Self::stride(other.head_dim));
        simd.vectorize(
            #[inline(always)]
            || {
                for ((sums, max), other) in self.each_row().zip(others) {
                    let other_max = other[sums.len()];
                    let other = Row::new(&other[..sums.len()]);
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

    /// Stores a row's weighted average of the values, times `scale`. The result is zeros if all of
    /// the row's scores were `-inf`. `sink` is one more score, which has a weight but no value.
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

/// Returns what to subtract from scores whose maximum is `max`. If all are `-inf`, subtracting
/// their maximum would make them NaN. Left unshifted, they weigh nothing.
#[inline(always)]
fn shift(max: f32) -> f32 {
    if max == f32::NEG_INFINITY { 0.0 } else { max }
}

/// Turns one row's tile of scores into weights, and updates the row's `max` and its sums of
/// weights. If `max` rises, all of `sums` is rescaled first.
///
/// The maximum may miss a NaN, which is harmless, because the NaN reaches the sums anyway.
#[inline(always)]
fn online_softmax_update<S: Simd>(
    simd: S,
    tile: &mut [f32; TILE_KEYS],
    sums: &mut [f32],
    max: &mut f32,
) {
    let (scores, weights) = in_place(tile);
    let tile_max = simd.reduce_max(fold_spans::<S, _>(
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
    let shift = simd.splat(shift(*max));
    let mut total = simd.splat(0.0);
    for_each_span::<S>(
        TILE_KEYS,
        #[inline(always)]
        |span| {
            let weight = exp2(simd, simd.sub(scores.load(simd, span), shift));
            weights.store(simd, span, weight);
            total = simd.add(total, weight);
        },
    );
    let weight_sums_at = sums.len() - MAX_LANES;
    let (earlier, all) = in_place(&mut sums[weight_sums_at..][..S::LANES]);
    all.map_from(
        simd,
        earlier,
        #[inline(always)]
        |earlier| simd.add(earlier, total),
    );
}

/// Replaces each score by `factor` times its `tanh`.
pub(super) fn apply_softcap<S: Simd>(simd: S, scores: &mut [f32], factor: f32) {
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

/// Yields the ranges of consecutive set bits, lowest first.
#[inline(always)]
pub(super) fn ranges_of_ones(mut bits: u64) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = (bits != 0).then(|| bits.trailing_zeros())?;
        let end = start + (bits >> start).trailing_ones();
        bits &= u64::MAX.unbounded_shl(end);
        Some(start as usize..end as usize)
    })
}
