//! The dot products of each row of one matrix with each row of another.

use super::tiles::{self, for_each_tile, multiply_add};
use super::{Ahead, LINE_BYTES, Matrix, Multiplier, fits};
use crate::simd::{Float, Simd};

/// A core reads this many distant runs of memory almost twice as fast as one.
pub(crate) const STREAMS: usize = 4;
/// How far a stream is fetched ahead. This carries it over the page edges, where the processor stops.
const LEAD_BYTES: usize = 512;

/// Sets `out[i * out_stride + j]` to the dot product of row `i` of `a` and row `j` of `b`.
///
/// An element of `a` is one of the multiplier's lanes. Each tile of `a` passes over all of `b`, so `b`
/// should fit a cache.
#[inline(never)]
pub(crate) fn dot_products<M: Multiplier<T>, T: Float>(
    multiplier: M,
    a: Matrix<'_, f32>,
    b: Matrix<'_, T>,
    (out, out_stride): (&mut [f32], usize),
    ahead: Ahead,
) {
    let turns =
        tiles::count::<M::Simd>(a.rows, b.rows.next_multiple_of(4)) * (b.columns / M::WIDTH);
    let mut ahead = ahead.per_turn(turns, b);
    for_each_tile!(M::Simd, a.rows, rows, R, W => {
        let (a, out) = (a.rows(rows.clone()), (&mut out[rows.start * out_stride..], out_stride));
        ahead = multiplier.compile(
            #[inline(always)]
            move || row_of_tiles::<M, T, R, W>(multiplier, a, b, out, ahead),
        );
    });
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops unroll in a debug build too")]
fn row_of_tiles<M: Multiplier<T>, T: Float, const R: usize, const W: usize>(
    multiplier: M,
    a: Matrix<'_, f32>,
    b: Matrix<'_, T>,
    (out, out_stride): (&mut [f32], usize),
    mut ahead: Ahead,
) -> Ahead {
    assert!(fits(out.len(), [R, b.rows], out_stride));
    let mut first = 0;
    while first < b.rows {
        let products = tile::<M, T, R, W>(
            multiplier,
            a,
            b,
            first,
            #[inline(always)]
            |_| ahead.fetch::<M, T, W>(multiplier),
        );
        for i in 0..R {
            let at = i * out_stride + first;
            if first + W <= b.rows {
                // SAFETY: `out` holds `R` rows of `b.rows` products.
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

/// The dot products of the `R` rows of `a` with up to [`STREAMS`] rows of `b`, each of which is a piece
/// of a long run that the caller goes on to read. It belongs inside [`Multiplier::compile`].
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
            if columns[0].addr() % LINE_BYTES < M::WIDTH * size_of::<T>() {
                for column in columns {
                    multiplier.simd().prefetch(column.cast::<u8>().wrapping_add(LEAD_BYTES));
                }
            }
        },
    )
}

/// The dot products of `a` with `W` rows of `b` from `first` on, where the last stands in for any that
/// are missing. `before_turn` gets the addresses of each turn's vectors in those rows.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops unroll in a debug build too")]
fn tile<M: Multiplier<T>, T: Float, const R: usize, const W: usize>(
    multiplier: M,
    a: Matrix<'_, f32>,
    b: Matrix<'_, T>,
    first: usize,
    mut before_turn: impl FnMut([*const T; W]),
) -> [[f32; W]; R] {
    assert!(a.rows == R && a.columns == b.columns.div_ceil(M::DEPTH) && first < b.rows);
    let simd = multiplier.simd();
    let rest = b.columns % M::WIDTH;
    let whole = b.columns - rest;
    let mut b_rows = [b.row(first); W];
    for j in 1..W {
        b_rows[j] = b.row((first + j).min(b.rows - 1));
    }
    let (mut sums, mut at) = ([[simd.splat(0.0); W]; R], 0);
    while at < whole {
        let mut columns = b_rows;
        for j in 0..W {
            columns[j] = b_rows[j].wrapping_add(at);
        }
        before_turn(columns);
        multiply_add::<M, T, R, W>(
            multiplier,
            &mut sums,
            // SAFETY: `i < R`, and a whole vector from `at` on lies in the row.
            #[inline(always)]
            |i| unsafe { simd.load(a.row(i).add(at / M::DEPTH)) },
            // SAFETY: likewise, and each of `b_rows` exists.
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
            // SAFETY: `i < R`, and the row has `lanes` elements from `whole` on.
            #[inline(always)]
            |i| unsafe {
                let from = a.row(i).add(whole / M::DEPTH);
                let is_whole = M::DEPTH > 1 && lanes == M::Simd::LANES;
                if is_whole { simd.load(from) } else { simd.load_first(from, lanes, 0.0) }
            },
            // SAFETY: each of `b_rows` exists, and has `rest` elements from `whole` on.
            #[inline(always)]
            |j| unsafe { multiplier.load_last_lanes(b_rows[j].add(whole), rest) },
        );
    }
    sum_each(simd, sums)
}

/// The sum of each vector's lanes.
#[inline(always)]
fn sum_each<S: Simd, const R: usize, const W: usize>(
    simd: S,
    vectors: [[S::Vector; W]; R],
) -> [[f32; W]; R] {
    const { assert!(W == 2 || W == 4) };
    let mut sums = [[0.0; W]; R];
    // Four are two rows of a narrow tile, whose last row is repeated if it has no partner.
    for group in 0..(R * W).div_ceil(4) {
        let (i, next) = (4 * group / W, (R - 1).min((4 * group + 2) / W));
        let four = [vectors[i][0], vectors[i][1], vectors[next][W - 2], vectors[next][W - 1]];
        [sums[i][0], sums[i][1], sums[next][W - 2], sums[next][W - 1]] = simd.sum_four(four);
    }
    sums
}
