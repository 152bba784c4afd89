//! A vector's elements one by one, for the end of a row and for rows with a stride.
//!
//! The latter are slow in any case. Inlined at every load, they would be most of what is compiled.

use super::{Float, MAX_LANES, Simd};

type Lanes<T> = [T; MAX_LANES];

#[inline(always)]
pub(super) fn to_lanes<S: Simd, T: Float>(simd: S, a: S::Vector) -> Lanes<T> {
    let mut lanes = [T::ZERO; MAX_LANES];
    // SAFETY: `lanes` holds at least a whole vector.
    unsafe { simd.store(lanes.as_mut_ptr(), a) };
    lanes
}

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
            // SAFETY: `i < count`.
            *lane = unsafe { from.add(i * stride).read_unaligned() };
        }
    }
    lanes
}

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
            // SAFETY: `i < count`.
            unsafe { to.add(i * stride).write_unaligned(lane) };
        }
    }
}

/// # Safety
/// As [`gather`].
#[cold]
#[inline(never)]
pub(super) unsafe fn gather_out_of_line<S: Simd, T: Float>(
    from: *const T,
    stride: usize,
    count: usize,
    fill: T,
) -> Lanes<T> {
    // SAFETY: the caller's promise.
    unsafe { gather::<S, T>(from, stride, count, fill) }
}

/// # Safety
/// As [`scatter`].
#[cold]
#[inline(never)]
pub(super) unsafe fn scatter_out_of_line<S: Simd, T: Float>(
    to: *mut T,
    stride: usize,
    count: usize,
    lanes: &Lanes<T>,
) {
    // SAFETY: the caller's promise.
    unsafe { scatter::<S, T>(to, stride, count, lanes) }
}
