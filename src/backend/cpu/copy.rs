//! Moves strided elements of any dtype, bit for bit.

use std::ptr;

/// Copies `len` elements of `size` bytes. `strides` are those of `from` and `to`, in elements.
///
/// # Safety
/// The elements of `from` are readable and those of `to` are writable. The two do not overlap. No
/// other thread writes the elements of `from`, or reads or writes those of `to`.
#[inline(always)]
pub(crate) unsafe fn copy_elements(
    from: *const u8,
    to: *mut u8,
    strides: (usize, usize),
    len: usize,
    size: usize,
) {
    let copy_each = |size: usize| {
        for i in 0..len {
            // SAFETY: `i` is below `len`, so the caller guarantees that element `i` is readable in
            // `from` and writable in `to`, and that the two do not overlap.
            unsafe {
                ptr::copy_nonoverlapping(
                    from.add(i * strides.0 * size),
                    to.add(i * strides.1 * size),
                    size,
                );
            }
        }
    };
    match size {
        // SAFETY: with strides of 1, the elements that the caller vouches for are exactly
        // `len * size` contiguous bytes on each side.
        _ if strides == (1, 1) => unsafe { ptr::copy_nonoverlapping(from, to, len * size) },
        // With a constant size, each element is copied by one move instead of a call to `memcpy`.
        1 => copy_each(1),
        2 => copy_each(2),
        4 => copy_each(4),
        _ => copy_each(size),
    }
}

/// Exchanges two rows of `len` elements of `size` bytes. In both, the elements lie `stride`
/// elements apart.
///
/// # Safety
/// Both rows are readable and writable. They do not overlap, and no other thread touches them.
#[inline(always)]
pub(crate) unsafe fn swap_elements(a: *mut u8, b: *mut u8, stride: usize, len: usize, size: usize) {
    let (pieces, bytes) = if stride == 1 { (1, len * size) } else { (len, size) };
    for at in (0..pieces).map(|piece| piece * stride * size) {
        // SAFETY: a piece is the whole row if its elements are contiguous, and otherwise one
        // element. Either way it lies in the rows, which the caller guarantees to be writable and
        // disjoint.
        unsafe { ptr::swap_nonoverlapping(a.add(at), b.add(at), bytes) };
    }
}
