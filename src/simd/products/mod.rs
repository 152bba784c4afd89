//! The two register-tiled matrix products that attention and the linear layer are made of.
//!
//! [`dot_products`] computes `A Bᵀ`, and [`add_weighted_rows`] adds `A B` to existing sums. Each
//! keeps a tile of accumulators in registers, and runs on the calling thread.
//!
//! In both, the order in which a result is summed depends only on the sum's length and the
//! instruction set. So a row's result has the same bits whichever other rows are in the call, and
//! whatever the shape of its tile.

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

/// A read-only view of a matrix whose rows are contiguous, and start `stride` elements apart.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    first: *const T,
    rows: usize,
    columns: usize,
    stride: usize,
    memory: PhantomData<&'a [T]>,
}

impl<'a, T: Float> Matrix<'a, T> {
    /// Views `values` as a matrix with `dims = [rows, columns]`, whose row `i` starts at
    /// `values[i * stride]`.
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

/// Whether a matrix of this shape and row stride lies within `len` elements.
#[inline(always)]
fn fits(len: usize, [rows, columns]: [usize; 2], stride: usize) -> bool {
    rows == 0 || (rows - 1).saturating_mul(stride).saturating_add(columns) <= len
}

/// Memory that a later product will read, and that the current product prefetches as it computes.
/// The hardware prefetcher does not foresee a jump to another memory page, or several short rows
/// that are read side by side.
///
/// Prefetches are issued in address order, which sets the hardware prefetcher going too. They are
/// spread evenly over the iterations of the innermost loop, because a burst would fill the queue of
/// cache misses and stall the arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Prefetch {
    address: *const u8,
    bytes: usize,
}

impl Prefetch {
    #[inline(always)]
    pub(crate) fn new<T>(values: &[T]) -> Self {
        Self { address: values.as_ptr().cast(), bytes: size_of_val(values) }
    }

    /// Cuts the memory into `count` equal pieces, and returns the one numbered `index`.
    #[inline(always)]
    pub(crate) fn piece(self, index: usize, count: usize) -> Self {
        let bytes = self.bytes.div_ceil(count.max(1));
        Self { address: self.address.wrapping_add(index * bytes), bytes }
    }

    /// Cuts the memory into one piece per iteration, and returns the first.
    ///
    /// If there is nothing to prefetch, the result points at `read`, the matrix that is being read.
    /// Prefetching an unmapped address would cost a TLB miss and a page walk in every iteration.
    #[inline(always)]
    fn per_iteration<T>(self, iterations: usize, read: Matrix<'_, T>) -> Self {
        if self.bytes == 0 {
            Self { address: read.first.cast(), ..self }
        } else {
            self.piece(0, iterations)
        }
    }

    /// Prefetches up to `W` vectors of `T` from this piece's start, and moves on to the next piece.
    #[inline(always)]
    fn prefetch<M: Multiplier<T>, T, const W: usize>(&mut self, multiplier: M) {
        let simd = multiplier.simd();
        simd.prefetch(self.address);
        // A product with many rows has so many iterations that one cache line covers a piece.
        // Further prefetches would only compete with the loads.
        if self.bytes > LINE_BYTES {
            for line in 1..(W * M::WIDTH * size_of::<T>()).div_ceil(LINE_BYTES) {
                simd.prefetch(self.address.wrapping_add(line * LINE_BYTES));
            }
        }
        self.address = self.address.wrapping_add(self.bytes);
    }
}
