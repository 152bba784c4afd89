//! Moves strided elements of any dtype, bit for bit.

use std::ptr;

/// Copies `len` elements of `size` bytes. `strides` are those of `from` and `to`, in elements.
///
/// # Safety
/// The elements of `from` are readable and those of `to` writable. They are apart, and no other
/// thread writes the former or touches the latter.
#[inline(always)]
pub(crate) unsafe fn copy_elements(
    from: *const u8,
    to: *mut u8,
    strides: (usize, usize),
    len: usize,
    size: usize,
) {
    let each = |size: usize| {
        for i in 0..len {
            // SAFETY: element `i` of each side, which the caller promises.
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
        // SAFETY: the caller's elements adjoin.
        _ if strides == (1, 1) => unsafe { ptr::copy_nonoverlapping(from, to, len * size) },
        // A constant size makes each copy one move, in place of a call.
        1 => each(1),
        2 => each(2),
        4 => each(4),
        _ => each(size),
    }
}

/// Exchanges two rows of `len` elements of `size` bytes, which lie `stride` elements apart.
///
/// # Safety
/// Both rows are readable and writable. They are apart, and no other thread touches them.
#[inline(always)]
pub(crate) unsafe fn swap_elements(a: *mut u8, b: *mut u8, stride: usize, len: usize, size: usize) {
    let (pieces, bytes) = if stride == 1 { (1, len * size) } else { (len, size) };
    for at in (0..pieces).map(|piece| piece * stride * size) {
        // SAFETY: the whole row if its elements adjoin, and else one of them.
        unsafe { ptr::swap_nonoverlapping(a.add(at), b.add(at), bytes) };
    }
}
