//! The two register-tiled matrix products that attention and the linear layer are made of.
//!
//! In both, the order of an element's sum depends on nothing but its length and the instruction set.
//! So a row's result has the same bits whichever rows share its call.

use std::marker::PhantomData;
use std::ops::Range;

use super::row::{Row, RowMut};
use super::{Float, Simd};

/// Evenly spaced rows of adjacent elements, which nothing writes.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    first: *const T,
    rows: usize,
    columns: usize,
    stride: usize,
    memory: PhantomData<&'a [T]>,
}

impl<'a, T: Float> Matrix<'a, T> {
    /// `dims` are the rows and columns, and row `i` starts at `values[i * stride]`.
    #[inline(always)]
    pub(crate) fn new(values: &'a [T], dims: [usize; 2], stride: usize) -> Self {
        assert!(fits(values.len(), dims, stride));
        let [rows, columns] = dims;
        Self { first: values.as_ptr(), rows, columns, stride, memory: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        Self { first: self.row(rows.start), rows: rows.len(), ..self }
    }

    /// A copy in f32, whose rows lie `stride` apart in `to`.
    #[inline(always)]
    pub(crate) fn widened<S: Simd>(
        self,
        simd: S,
        to: &mut [f32],
        stride: usize,
    ) -> Matrix<'_, f32> {
        simd.vectorize(
            #[inline(always)]
            || {
                for index in 0..self.rows {
                    // SAFETY: the row lies in the slice that the matrix was made from.
                    let row = unsafe { Row::from_raw(self.row(index), self.columns, 1) };
                    RowMut::new(&mut to[index * stride..]).convert_from(simd, row);
                }
            },
        );
        Matrix::new(to, [self.rows, self.columns], stride)
    }

    #[inline(always)]
    fn row(self, index: usize) -> *const T {
        self.first.wrapping_add(index * self.stride)
    }
}

#[inline(always)]
fn fits(len: usize, [rows, columns]: [usize; 2], stride: usize) -> bool {
    rows == 0 || (rows - 1).saturating_mul(stride).saturating_add(columns) <= len
}

/// Memory that a later product will read. This one fetches it bit by bit as it computes, since the
/// processor does not foresee a jump to another page, or several short rows read side by side.
///
/// It is fetched as four streams, which a core reads almost twice as fast as one.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    address: *const u8,
    /// In bytes, between streams.
    stride: usize,
    /// The cache lines of each stream: in all, and then for each tile.
    lines: usize,
}

impl Ahead {
    pub(crate) const STREAMS: usize = 4;
    pub(crate) const NOTHING: Self = Self { address: std::ptr::null(), stride: 0, lines: 0 };
    const LINE: usize = 64;

    #[inline(always)]
    pub(crate) fn new<T>(values: &[T]) -> Self {
        let stride = size_of_val(values) / Self::STREAMS;
        Self { address: values.as_ptr().cast(), stride, lines: stride.div_ceil(Self::LINE) }
    }

    /// As much as the first rows of `matrix`, from `distance` elements past them. It need not exist.
    #[inline(always)]
    pub(crate) fn past<T>(matrix: Matrix<'_, T>, distance: usize) -> Self {
        let (address, lines) = (
            matrix.first.wrapping_add(distance).cast(),
            (matrix.columns * size_of::<T>()).div_ceil(Self::LINE),
        );
        Self { address, stride: matrix.stride.wrapping_mul(size_of::<T>()), lines }
    }

    /// Piece `index` of `count`.
    #[inline(always)]
    pub(crate) fn piece(self, index: usize, count: usize) -> Self {
        let lines = if count > 1 { self.lines.div_ceil(count) } else { self.lines };
        Self { address: self.address.wrapping_add(index * lines * Self::LINE), lines, ..self }
    }

    /// Fetches a tile's share. Inside its loop, that would take turns from the loads.
    #[inline(always)]
    fn fetch<S: Simd>(&mut self, simd: S) {
        for _ in 0..self.lines {
            for stream in 0..Self::STREAMS {
                simd.prefetch(self.address.wrapping_add(stream.wrapping_mul(self.stride)));
            }
            self.address = self.address.wrapping_add(Self::LINE);
        }
    }
}

/// The accumulators that a tile has for each row of the left matrix.
const TILE_WIDTH: usize = 4;

/// A tile needs its accumulators, a vector for each of its rows, and one more.
const fn tile_rows<S: Simd>() -> usize {
    (S::REGISTERS - 1) / (TILE_WIDTH + 1)
}

/// Evaluates `$body` for each tile's `$rows`, with `$count` as the constant number of them. Tiles are
/// about equally high, since a lone row cannot keep the multipliers busy.
macro_rules! for_each_tile {
    ($simd:ty, $all:expr, $rows:ident, $count:ident => $body:expr) => {
        for_each_tile!($simd, $all, $rows, $count => $body; 1 2 3 4 5 6)
    };
    ($simd:ty, $all:expr, $rows:ident, $count:ident => $body:expr; $($height:literal)*) => {
        let (most, mut start) = (tile_rows::<$simd>(), 0);
        while start < $all {
            let left = $all - start;
            let height = if left <= most { left } else { most.min(left.div_ceil(2)) };
            $(if const { $height <= tile_rows::<$simd>() } && height == $height {
                const $count: usize = $height;
                let $rows = start..start + height;
                $body;
            })*
            start += height;
        }
    };
}

/// Sets `out[i * out_stride + j]` to the dot product of row `i` of `a` and row `j` of `b`.
///
/// Each tile of `a` passes over all of `b`, so `b` should fit a cache.
#[inline(never)]
pub(crate) fn dot_products<S: Simd, T: Float>(
    simd: S,
    a: Matrix<'_, f32>,
    b: Matrix<'_, T>,
    (out, out_stride): (&mut [f32], usize),
    ahead: Ahead,
) {
    assert_eq!(a.columns, b.columns);
    let tiles = a.rows.div_ceil(tile_rows::<S>()) * b.rows.div_ceil(TILE_WIDTH);
    let mut ahead = ahead.piece(0, tiles);
    simd.vectorize(
        #[inline(always)]
        move || {
            for_each_tile!(S, a.rows, rows, R => {
                let out = (&mut out[rows.start * out_stride..], out_stride);
                ahead = dot_tiles::<S, T, R>(simd, a.rows(rows), b, out, ahead)
            });
        },
    );
}

#[inline(always)]
fn dot_tiles<S: Simd, T: Float, const R: usize>(
    simd: S,
    a: Matrix<'_, f32>,
    b: Matrix<'_, T>,
    (out, out_stride): (&mut [f32], usize),
    mut ahead: Ahead,
) -> Ahead {
    assert!(a.rows == R && a.columns == b.columns && fits(out.len(), [R, b.rows], out_stride));
    let (whole, rest) = (a.columns - a.columns % S::LANES, a.columns % S::LANES);
    let mut first = 0;
    while first < b.rows {
        // A last tile that is too narrow repeats a row.
        let last = b.rows - 1;
        let b_rows = [first, last.min(first + 1), last.min(first + 2), last.min(first + 3)];
        let mut sums = [[simd.splat(0.0); TILE_WIDTH]; R];
        let mut at = 0;
        ahead.fetch(simd);
        while at < whole {
            multiply_add(
                simd,
                &mut sums,
                // SAFETY: `i < R`, and a whole vector from `at` on lies in the row.
                #[inline(always)]
                |i| unsafe { simd.load(a.row(i).add(at)) },
                // SAFETY: likewise, and each of `b_rows` exists.
                #[inline(always)]
                |j| unsafe { simd.load(b.row(b_rows[j]).add(at)) },
            );
            at += S::LANES;
        }
        if rest > 0 {
            multiply_add(
                simd,
                &mut sums,
                // SAFETY: `i < R`, and the row has `rest` elements from `whole` on.
                #[inline(always)]
                |i| unsafe { simd.load_first(a.row(i).add(whole), rest, 0.0) },
                // SAFETY: likewise, and each of `b_rows` exists.
                #[inline(always)]
                |j| unsafe { simd.load_first(b.row(b_rows[j]).add(whole), rest, T::ZERO) },
            );
        }
        for (i, &row) in sums.iter().enumerate() {
            let (products, at) = (simd.sum_four(row), i * out_stride + first);
            if first + TILE_WIDTH <= b.rows {
                // SAFETY: `out` holds `R` rows of `b.rows` products.
                unsafe { out.as_mut_ptr().add(at).cast::<[f32; TILE_WIDTH]>().write(products) };
            } else {
                for (j, product) in products.into_iter().enumerate() {
                    if first + j < b.rows {
                        out[at + j] = product;
                    }
                }
            }
        }
        first += TILE_WIDTH;
    }
    ahead
}

/// `sums[i][j] += left(i) * right(j)`, with each loaded once.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops unroll in a debug build too")]
fn multiply_add<S: Simd, const R: usize, const W: usize>(
    simd: S,
    sums: &mut [[S::Vector; W]; R],
    left: impl Fn(usize) -> S::Vector,
    right: impl Fn(usize) -> S::Vector,
) {
    let mut lefts = [simd.splat(0.0); R];
    for i in 0..R {
        lefts[i] = left(i);
    }
    for j in 0..W {
        let right = right(j);
        for i in 0..R {
            sums[i][j] = simd.mul_add(lefts[i], right, sums[i][j]);
        }
    }
}

/// Adds row `j` of `values` times `weights[i][j]` to row `i` of `sums`, for each `j` in order.
///
/// The rows of `sums` are padded to whole vectors.
#[inline(never)]
pub(crate) fn add_weighted_rows<S: Simd, T: Float>(
    simd: S,
    weights: Matrix<'_, f32>,
    values: Matrix<'_, T>,
    (sums, sums_stride): (&mut [f32], usize),
    ahead: Ahead,
) {
    let tiles =
        weights.rows.div_ceil(tile_rows::<S>()) * (values.columns / (TILE_WIDTH * S::LANES));
    let mut ahead = ahead.piece(0, tiles);
    for_each_tile!(S, weights.rows, rows, R => {
        let (sums, weights) = (&mut sums[rows.start * sums_stride..], weights.rows(rows));
        ahead = simd.vectorize(
            #[inline(always)]
            move || {
                let mut tiles = WeightedTiles { weights, values, sums, sums_stride, ahead };
                let mut at = 0;
                while at + TILE_WIDTH * S::LANES <= values.columns {
                    at = tiles.add::<S, R, TILE_WIDTH>(simd, at);
                }
                while at < values.columns {
                    at = tiles.add::<S, R, 1>(simd, at);
                }
                tiles.ahead
            },
        )
    });
}

struct WeightedTiles<'a, T> {
    weights: Matrix<'a, f32>,
    values: Matrix<'a, T>,
    sums: &'a mut [f32],
    sums_stride: usize,
    ahead: Ahead,
}

impl<T: Float> WeightedTiles<'_, T> {
    /// Does `W` vectors of columns from `at` on, and returns their end. A lone one may be partial.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "plain loops unroll in a debug build too")]
    fn add<S: Simd, const R: usize, const W: usize>(&mut self, simd: S, at: usize) -> usize {
        let (weights, values, end) = (self.weights, self.values, at + W * S::LANES);
        assert!(weights.rows == R && weights.columns == values.rows);
        assert!(at < values.columns && (W == 1 || end <= values.columns));
        assert!(fits(self.sums.len(), [R, end], self.sums_stride));
        let (first_sum, stride) = (self.sums.as_mut_ptr().wrapping_add(at), self.sums_stride);
        let mut sums = [[simd.splat(0.0); W]; R];
        for i in 0..R {
            for j in 0..W {
                // SAFETY: `self.sums` has `R` rows that reach `end`.
                sums[i][j] = unsafe { simd.load(first_sum.add(i * stride + j * S::LANES)) };
            }
        }
        if W > 1 {
            self.ahead.fetch(simd);
        }
        for row in 0..values.rows {
            let from = values.row(row).wrapping_add(at);
            multiply_add(
                simd,
                &mut sums,
                // SAFETY: `i < R`, and `weights` has a column for each row of `values`.
                #[inline(always)]
                |i| simd.splat(unsafe { *weights.row(i).add(row) }),
                // SAFETY: each branch stays before the row's end.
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
                // SAFETY: the vectors that were loaded above.
                unsafe { simd.store(first_sum.add(i * stride + j * S::LANES), sums[i][j]) };
            }
        }
        end
    }
}
