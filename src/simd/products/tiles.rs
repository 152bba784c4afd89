//! How a product is cut into tiles of accumulators that stay in registers.
//!
//! A tile's height is its number of rows of the left matrix, and its width is the number of
//! accumulators for each of those rows. Both are compile-time constants, so its loops unroll.

use std::ops::Range;

use super::multiplier::{Multiplier, Vector};
use crate::simd::Simd;

/// The height of the tallest tile.
pub(super) const MAX_ROWS: usize = 6;

/// The width of a tile of this height. Where registers are few, a tile gives up width before
/// height: each vector of the right matrix may have to be widened, and a taller tile spreads that
/// cost over more rows.
pub(super) const fn width<S: Simd>(height: usize) -> usize {
    const { assert!(has_registers::<S>(MAX_ROWS, 2)) };
    if has_registers::<S>(height, 4) { 4 } else { 2 }
}

/// Whether a tile fits in the registers. It needs one for each accumulator, one for each operand
/// along its shorter side, and one for the current operand of its longer side.
const fn has_registers<S: Simd>(height: usize, width: usize) -> bool {
    height * width + if height < width { height } else { width } < S::REGISTERS
}

/// Cuts `0..all` into the rows of each tile. The last two tiles get about equally many, since a
/// tile of one row cannot keep the multiply-add units busy.
#[inline(always)]
pub(super) fn rows(all: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let left = all - start;
        let height = if left <= MAX_ROWS { left } else { MAX_ROWS.min(left.div_ceil(2)) };
        start += height;
        (height > 0).then_some(start - height..start)
    })
}

/// Counts the whole tiles in a product of `all` rows that needs `accumulators` for each row.
#[inline(always)]
pub(super) fn count<S: Simd>(all: usize, accumulators: usize) -> usize {
    rows(all).map(|rows| accumulators >> width::<S>(rows.len()).ilog2()).sum()
}

/// Cuts `$all` rows into tiles, and evaluates `$body` for each. The body sees the tile's range of
/// rows as `$rows`, and its shape as the constants `$height` and `$width`.
macro_rules! for_each_tile {
    ($simd:ty, $all:expr, $rows:ident, $height:ident, $width:ident => $body:expr) => {
        for_each_tile!($simd, $all, $rows, $height, $width => $body; 1 2 3 4 5 6)
    };
    ($simd:ty, $all:expr, $rows:ident, $height:ident, $width:ident => $body:expr; $($each:literal)*) => {
        const { assert!([$($each),*].len() == tiles::MAX_ROWS) };
        for $rows in tiles::rows($all) {
            $(if $rows.len() == $each {
                const $height: usize = $each;
                if const { tiles::width::<$simd>($each) == 4 } {
                    const $width: usize = 4;
                    $body
                } else {
                    const $width: usize = 2;
                    $body
                }
            })*
        }
    };
}
pub(super) use for_each_tile;

/// Does `sums[i][j] += left(i) * right(j)` for each `i < R` and `j < W`.
///
/// `left` and `right` are called with no other indices, which their unsafe loads rely on. Each
/// operand is loaded once: those of the tile's shorter side stay in registers while those of the
/// longer side pass by.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops unroll in a debug build too")]
pub(super) fn multiply_add<M: Multiplier<T>, T, const R: usize, const W: usize>(
    multiplier: M,
    sums: &mut [[Vector<M, T>; W]; R],
    left: impl Fn(usize) -> Vector<M, T>,
    right: impl Fn(usize) -> Vector<M, T>,
) {
    let simd = multiplier.simd();
    if const { R < W } {
        let mut lefts = [simd.splat(0.0); R];
        for i in 0..R {
            lefts[i] = left(i);
        }
        for j in 0..W {
            let right = right(j);
            for i in 0..R {
                sums[i][j] = multiplier.add_products(lefts[i], right, sums[i][j]);
            }
        }
    } else {
        let mut rights = [simd.splat(0.0); W];
        for j in 0..W {
            rights[j] = right(j);
        }
        for i in 0..R {
            let left = left(i);
            for j in 0..W {
                sums[i][j] = multiplier.add_products(left, rights[j], sums[i][j]);
            }
        }
    }
}
