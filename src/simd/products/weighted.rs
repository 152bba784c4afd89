//! `A B`: sums of one matrix's rows, weighted by the elements of another.
//!
//! A tile is `R` rows by `W` vectors of the sums. It loads them into registers, adds every row of
//! `values` times a broadcast weight, and stores them again. No sum crosses lanes.

use super::tiles::{self, for_each_tile, multiply_add};
use super::{Matrix, Prefetch, fits};
use crate::simd::{Float, Simd};

/// Adds row `j` of `values` times `weights[i][j]` to row `i` of `sums`, for each `j` in order.
///
/// The rows of `sums` are padded to whole vectors.
#[inline(never)]
pub(crate) fn add_weighted_rows<S: Simd, T: Float>(
    simd: S,
    weights: Matrix<'_, f32>,
    values: Matrix<'_, T>,
    (sums, sums_stride): (&mut [f32], usize),
    ahead: Prefetch,
) {
    let iterations = tiles::count::<S>(weights.rows, values.columns / S::LANES) * values.rows;
    let mut ahead = ahead.per_iteration(iterations, values);
    for_each_tile!(S, weights.rows, rows, R, W => {
        let sums = &mut sums[rows.start * sums_stride..];
        let weights = weights.rows(rows.clone());
        ahead = simd.vectorize(
            #[inline(always)]
            move || {
                let mut tiles = WeightedTiles { weights, values, sums, sums_stride, ahead };
                let mut at = 0;
                while at + W * S::LANES <= values.columns {
                    at = tiles.add::<S, R, W>(simd, at);
                }
                while at < values.columns {
                    at = tiles.add::<S, R, 1>(simd, at);
                }
                tiles.ahead
            },
        );
    });
}

/// The operands of one row of tiles. `weights` and `sums` start at the first row of those tiles.
struct WeightedTiles<'a, T> {
    weights: Matrix<'a, f32>,
    values: Matrix<'a, T>,
    sums: &'a mut [f32],
    sums_stride: usize,
    ahead: Prefetch,
}

impl<T: Float> WeightedTiles<'_, T> {
    /// Updates the tile that covers `W` vectors of columns from `at` on, and returns the column at
    /// which it ends. Only a tile with `W == 1` may reach past the last column of `values`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "plain loops unroll in a debug build too")]
    fn add<S: Simd, const R: usize, const W: usize>(&mut self, simd: S, at: usize) -> usize {
        let weights = self.weights;
        let values = self.values;
        let end = at + W * S::LANES;
        assert!(weights.rows == R && weights.columns == values.rows);
        assert!(at < values.columns && (W == 1 || end <= values.columns));
        assert!(fits(self.sums.len(), [R, end], self.sums_stride));
        let first_sum = self.sums.as_mut_ptr().wrapping_add(at);
        let stride = self.sums_stride;
        let mut sums = [[simd.splat(0.0); W]; R];
        for i in 0..R {
            for j in 0..W {
                // SAFETY: `self.sums` was asserted to hold `R` rows of at least `end` elements.
                sums[i][j] = unsafe { simd.load(first_sum.add(i * stride + j * S::LANES)) };
            }
        }
        for row in 0..values.rows {
            if W > 1 {
                self.ahead.prefetch::<S, T, W>(simd);
            }
            let from = values.row(row).wrapping_add(at);
            multiply_add::<S, T, R, W>(
                simd,
                &mut sums,
                // SAFETY: `i < R`, and `weights` has a column for each row of `values`.
                #[inline(always)]
                |i| simd.splat(unsafe { *weights.row(i).add(row) }),
                // SAFETY: the partial load stops at the row's end. The whole load happens only if
                // `end <= values.columns`, which was asserted for `W > 1`.
                #[inline(always)]
                |j| unsafe {
                    match W == 1 && end > values.columns {
                        true => simd.load_first(from, values.columns - at, T::ZERO),
                        false => simd.load(from.add(j * S::LANES)),
                    }
                },
            );
        }
        for i in 0..R {
            for j in 0..W {
                // SAFETY: these are the addresses in `self.sums` that were loaded above.
                unsafe { simd.store(first_sum.add(i * stride + j * S::LANES), sums[i][j]) };
            }
        }
        end
    }
}
