//! `A Bᵀ`: the dot product of each row of one matrix with each row of another.
//!
//! A tile is `R` rows of `a` by `W` rows of `b`. It keeps one vector of partial sums in a register
//! for each of its dot products, walks along the rows a vector at a time, and sums the lanes of
//! each accumulator at the end.

use super::tiles::{self, for_each_tile, multiply_add};
use super::{LINE_BYTES, Matrix, Multiplier, Prefetch, fits};
use crate::simd::{Float, Simd};

/// The number of streams that [`dot_streams`] reads side by side. A core reads this many distant
/// ranges of memory almost twice as fast as it reads one.
pub(crate) const STREAMS: usize = 4;
/// The prefetch distance within a stream. It carries the stream across the boundaries of memory
/// pages, where the hardware prefetcher stops.
const PREFETCH_BYTES: usize = 512;

/// Sets `out[i * out_stride + j]` to the dot product of row `i` of `a` and row `j` of `b`.
///
/// `a` is already laid out in the multiplier's lanes, so each of its elements holds `M::DEPTH`
/// values. Each tile's rows of `a` pass over all of `b`, so `b` should fit in a processor cache.
#[inline(never)]
pub(crate) fn dot_products<M: Multiplier<T>, T: Float>(
    multiplier: M,
    a: Matrix<'_, f32>,
    b: Matrix<'_, T>,
    (out, out_stride): (&mut [f32], usize),
    ahead: Prefetch,
) {
    let iterations =
        tiles::count::<M::Simd>(a.rows, b.rows.next_multiple_of(4)) * (b.columns / M::WIDTH);
    let mut ahead = ahead.per_iteration(iterations, b);
    for_each_tile!(M::Simd, a.rows, rows, R, W => {
        let a = a.rows(rows.clone());
        let out = (&mut out[rows.start * out_stride..], out_stride);
        ahead = multiplier.compile(
            #[inline(always)]
            move || row_of_tiles::<M, T, R, W>(multiplier, a, b, out, ahead),
        );
    });
}

/// Multiplies the `R` rows of `a` with all rows of `b`, `W` at a time. It returns `ahead`, advanced
/// past what it has prefetched.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops unroll in a debug build too")]
fn row_of_tiles<M: Multiplier<T>, T: Float, const R: usize, const W: usize>(
    multiplier: M,
    a: Matrix<'_, f32>,
    b: Matrix<'_, T>,
    (out, out_stride): (&mut [f32], usize),
    mut ahead: Prefetch,
) -> Prefetch {
    assert!(fits(out.len(), [R, b.rows], out_stride));
    let mut first = 0;
    while first < b.rows {
        let products = tile::<M, T, R, W>(
            multiplier,
            a,
            b,
            first,
            #[inline(always)]
            |_| ahead.prefetch::<M, T, W>(multiplier),
        );
        for i in 0..R {
            let at = i * out_stride + first;
            if first + W <= b.rows {
                // SAFETY: `out` was asserted to hold `R` rows of `b.rows` products, and these `W`
                // products lie within row `i`.
                unsafe { out.as_mut_ptr().add(at).cast::<[f32; W]>().write(products[i]) };
            } else {
                for j in 0..W {
                    if first + j < b.rows {
                        out[at + j] = products[i][j];
                    }
                }
            }
        }
        first += W;
    }
    ahead
}

/// Returns the dot products of the `R` rows of `a` with the up to [`STREAMS`] rows of `b`.
///
/// Each row of `b` is part of a long stream that the caller goes on to read, so the memory after it
/// is prefetched. Call this inside [`Multiplier::compile`].
#[inline(always)]
pub(crate) fn dot_streams<M: Multiplier<T>, T: Float, const R: usize>(
    multiplier: M,
    a: Matrix<'_, f32>,
    b: Matrix<'_, T>,
) -> [[f32; STREAMS]; R] {
    tile(
        multiplier,
        a,
        b,
        0,
        #[inline(always)]
        |columns| {
            // Prefetch only once per cache line, even where a line holds several vectors.
            if columns[0].addr() % LINE_BYTES < M::WIDTH * size_of::<T>() {
                for column in columns {
                    multiplier.simd().prefetch(column.cast::<u8>().wrapping_add(PREFETCH_BYTES));
                }
            }
        },
    )
}

/// Returns the dot products of the `R` rows of `a` with the `W` rows of `b` from `first` on. Where
/// `b` has too few rows, its last row stands in for the missing ones.
///
/// `before_iteration` is the hook for prefetching. It gets the addresses of the `W` whole vectors
/// of `b` that an iteration is about to load.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops unroll in a debug build too")]
fn tile<M: Multiplier<T>, T: Float, const R: usize, const W: usize>(
    multiplier: M,
    a: Matrix<'_, f32>,
    b: Matrix<'_, T>,
    first: usize,
    mut before_iteration: impl FnMut([*const T; W]),
) -> [[f32; W]; R] {
    assert!(a.rows == R && a.columns == b.columns.div_ceil(M::DEPTH) && first < b.rows);
    let simd = multiplier.simd();
    let rest = b.columns % M::WIDTH;
    let whole = b.columns - rest;
    let mut b_rows = [b.row(first); W];
    for j in 1..W {
        b_rows[j] = b.row((first + j).min(b.rows - 1));
    }
    let mut sums = [[simd.splat(0.0); W]; R];
    let mut at = 0;
    while at < whole {
        let mut columns = b_rows;
        for j in 0..W {
            columns[j] = b_rows[j].wrapping_add(at);
        }
        before_iteration(columns);
        multiply_add::<M, T, R, W>(
            multiplier,
            &mut sums,
            // SAFETY: `i < R`, so the row of `a` exists. `at < whole`, so a whole vector from there
            // on lies in it.
            #[inline(always)]
            |i| unsafe { simd.load(a.row(i).add(at / M::DEPTH)) },
            // SAFETY: each of `b_rows` is a row of `b`, and `at + M::WIDTH <= whole`, so the vector
            // lies in that row.
            #[inline(always)]
            |j| unsafe { multiplier.load_lanes(columns[j]) },
        );
        at += M::WIDTH;
    }
    if rest > 0 {
        let lanes = rest.div_ceil(M::DEPTH);
        multiply_add::<M, T, R, W>(
            multiplier,
            &mut sums,
            // SAFETY: `i < R`, and the row of `a` has `lanes` elements from `whole / M::DEPTH` on.
            #[inline(always)]
            |i| unsafe {
                let from = a.row(i).add(whole / M::DEPTH);
                let is_whole = M::DEPTH > 1 && lanes == M::Simd::LANES;
                if is_whole { simd.load(from) } else { simd.load_first(from, lanes, 0.0) }
            },
            // SAFETY: each of `b_rows` is a row of `b`, which has `rest` elements from `whole` on.
            #[inline(always)]
            |j| unsafe { multiplier.load_last_lanes(b_rows[j].add(whole), rest) },
        );
    }
    sum_each(simd, sums)
}

/// Sums the lanes of each of a tile's accumulators.
#[inline(always)]
fn sum_each<S: Simd, const R: usize, const W: usize>(
    simd: S,
    vectors: [[S::Vector; W]; R],
) -> [[f32; W]; R] {
    const { assert!(W == 2 || W == 4) };
    let mut sums = [[0.0; W]; R];
    // `reduce_sum4` takes one row of a tile of width 4, or two rows of a tile of width 2. In the
    // latter case, a last row without a partner is passed twice.
    for group in 0..(R * W).div_ceil(4) {
        let i = 4 * group / W;
        let next = (R - 1).min((4 * group + 2) / W);
        let four = [vectors[i][0], vectors[i][1], vectors[next][W - 2], vectors[next][W - 1]];
        [sums[i][0], sums[i][1], sums[next][W - 2], sums[next][W - 1]] = simd.reduce_sum4(four);
    }
    sums
}
