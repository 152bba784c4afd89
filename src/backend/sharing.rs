//! Finds out whether tensors share a storage, and whether they may share an element of it.

use candle_core::Tensor;

use crate::layout::may_overlap;

/// The address of the tensor's storage. It is equal for tensors of one storage, and candle takes
/// its locks in the order of these addresses.
pub(super) fn storage_address(tensor: &Tensor) -> usize {
    // The read guard is dropped at once, because holding two of them can deadlock with a waiting
    // writer.
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

/// A number that is equal for tensors whose offsets count from the same memory. On Metal, distinct
/// storages can share one buffer.
fn memory_identity(tensor: &Tensor) -> usize {
    #[cfg(feature = "metal")]
    if let candle_core::Storage::Metal(storage) = &*tensor.storage_and_layout().0 {
        return super::metal::buffer_identity(storage);
    }
    storage_address(tensor)
}

/// Whether `a` and `b` may share an element.
pub(crate) fn overlaps(a: &Tensor, b: &Tensor) -> bool {
    memory_identity(a) == memory_identity(b) && may_overlap(a.layout(), b.layout())
}

/// The indices of two tensors that may share an element, lower first.
pub(crate) fn first_overlap<'a>(
    tensors: impl IntoIterator<Item = &'a Tensor>,
) -> Option<(usize, usize)> {
    let located = tensors.into_iter().enumerate();
    let mut located: Vec<_> = located.map(|(i, t)| (memory_identity(t), i, t.layout())).collect();
    located.sort_unstable_by_key(|&(address, index, _)| (address, index));
    // Only tensors in the same memory can overlap, so only those are compared in pairs.
    for storage in located.chunk_by(|a, b| a.0 == b.0) {
        for (at, &(_, first, a)) in storage.iter().enumerate() {
            if let Some(other) = storage[at + 1..].iter().find(|b| may_overlap(a, b.2)) {
                return Some((first, other.1));
            }
        }
    }
    None
}
