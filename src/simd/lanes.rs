//! Loads and stores a vector one element at a time, for the tail of a row and for strided rows.
//!
//! Strided rows use the out-of-line functions. They are slow in any case, and inlining their loop
//! at every load would make it most of the compiled code.

use super::{Float, MAX_LANES, Simd};

/// An array that can hold a vector of any instruction set.
type Lanes<T> = [T; MAX_LANES];

/// Rounds the lanes of `a` to `T`, and returns them at the start of an array.
#[inline(always)]
pub(super) fn to_lanes<S: Simd, T: Float>(simd: S, a: S::Vector) -> Lanes<T> {
    let mut lanes = [T::ZERO; MAX_LANES];
    // SAFETY: `lanes` holds at least a whole vector.
    unsafe { simd.store(lanes.as_mut_ptr(), a) };
    lanes
}

/// Reads `count` elements that lie `stride` apart. The remaining lanes are set to `fill`.
///
/// # Safety
/// `from + i * stride` is valid for reading for every `i < count`.
#[inline(always)]
pub(super) unsafe fn gather<S: Simd, T: Float>(
    from: *const T,
    stride: usize,
    count: usize,
    fill: T,
) -> Lanes<T> {
    let mut lanes = [fill; MAX_LANES];
    for (i, lane) in lanes[..S::LANES].iter_mut().enumerate() {
        if i < count {
            // SAFETY: `i < count`, so the caller guarantees that this element is readable.
            *lane = unsafe { from.add(i * stride).read_unaligned() };
        }
    }
    lanes
}

/// Writes the first `count` lanes to elements that lie `stride` apart.
///
/// # Safety
/// `to + i * stride` is valid for writing for every `i < count`.
#[inline(always)]
pub(super) unsafe fn scatter<S: Simd, T: Float>(
    to: *mut T,
    stride: usize,
    count: usize,
    lanes: &Lanes<T>,
) {
    for (i, &lane) in lanes[..S::LANES].iter().enumerate() {
        if i < count {
            // SAFETY: `i < count`, so the caller guarantees that this element is writable.
            unsafe { to.add(i * stride).write_unaligned(lane) };
        }
    }
}

/// # Safety
/// As for [`gather`], `from + i * stride` is valid for reading for every `i < count`.
#[cold]
#[inline(never)]
pub(super) unsafe fn gather_out_of_line<S: Simd, T: Float>(
    from: *const T,
    stride: usize,
    count: usize,
    fill: T,
) -> Lanes<T> {
    // SAFETY: the caller guarantees that the `count` strided elements are readable.
    unsafe { gather::<S, T>(from, stride, count, fill) }
}

/// # Safety
/// As for [`scatter`], `to + i * stride` is valid for writing for every `i < count`.
#[cold]
#[inline(never)]
pub(super) unsafe fn scatter_out_of_line<S: Simd, T: Float>(
    to: *mut T,
    stride: usize,
    count: usize,
    lanes: &Lanes<T>,
) {
    // SAFETY: the caller guarantees that the `count` strided elements are writable.
    unsafe { scatter::<S, T>(to, stride, count, lanes) }
}
