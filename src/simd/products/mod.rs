//! The two register-tiled matrix products that attention and the linear layer are made of.
//!
//! In both, the order of an element's sum depends on nothing but its length and the instruction set.
//! So a row's result has the same bits whichever rows share its call, and whatever its tile's shape.

#[cfg(target_arch = "x86_64")]
mod avx512_bf16;
mod dot;
mod multiplier;
mod tiles;
mod weighted;

use std::marker::PhantomData;
use std::ops::Range;

pub(crate) use dot::{STREAMS, dot_products, dot_streams};
pub(crate) use multiplier::{Multiplier, bf16_pairs};
pub(crate) use weighted::add_weighted_rows;

use super::{Float, Simd};

const LINE_BYTES: usize = 64;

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

    #[inline(always)]
    fn row(self, index: usize) -> *const T {
        self.first.wrapping_add(index * self.stride)
    }
}

#[inline(always)]
fn fits(len: usize, [rows, columns]: [usize; 2], stride: usize) -> bool {
    rows == 0 || (rows - 1).saturating_mul(stride).saturating_add(columns) <= len
}

/// Memory that a later product will read. This one fetches it as it computes, since the processor does
/// not foresee a jump to another page, or several short rows read side by side.
///
/// Fetches go in address order, which sets the processor's own prefetcher going too. They are spread
/// evenly over the innermost loop: a burst fills the queue of misses, and stalls the arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    address: *const u8,
    bytes: usize,
}

impl Ahead {
    #[inline(always)]
    pub(crate) fn new<T>(values: &[T]) -> Self {
        Self { address: values.as_ptr().cast(), bytes: size_of_val(values) }
    }

    /// Piece `index` of `count`.
    #[inline(always)]
    pub(crate) fn piece(self, index: usize, count: usize) -> Self {
        let bytes = self.bytes.div_ceil(count.max(1));
        Self { address: self.address.wrapping_add(index * bytes), bytes }
    }

    /// The first of `turns` pieces. If there is nothing to fetch, it stays on the matrix that is being
    /// read: an address without memory behind it would cost a walk of the page tables at each turn.
    #[inline(always)]
    fn per_turn<T>(self, turns: usize, read: Matrix<'_, T>) -> Self {
        if self.bytes == 0 {
            Self { address: read.first.cast(), ..self }
        } else {
            self.piece(0, turns)
        }
    }

    /// Fetches up to `W` vectors of `T` from this piece's start, and moves on to the next piece.
    #[inline(always)]
    fn fetch<M: Multiplier<T>, T, const W: usize>(&mut self, multiplier: M) {
        let simd = multiplier.simd();
        simd.prefetch(self.address);
        // A tall product has so many turns that one line covers a piece, and more would only take load slots.
        if self.bytes > LINE_BYTES {
            for line in 1..(W * M::WIDTH * size_of::<T>()).div_ceil(LINE_BYTES) {
                simd.prefetch(self.address.wrapping_add(line * LINE_BYTES));
            }
        }
        self.address = self.address.wrapping_add(self.bytes);
    }
}
