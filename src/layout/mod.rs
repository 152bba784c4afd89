//! Geometry of strided tensors: where their rows start, and whether two views share an element.

mod overlap;
mod rows;

use candle_core::Layout;

pub(crate) use overlap::{may_overlap, same_elements};
pub(crate) use rows::Rows;

/// How many elements a storage needs to hold `layout`, or `None` if that overflows.
#[inline]
pub(crate) fn extent(layout: &Layout) -> Option<usize> {
    if layout.dims().contains(&0) {
        return Some(0);
    }
    let mut axes = layout.dims().iter().zip(layout.stride());
    axes.try_fold(layout.start_offset().checked_add(1)?, |end, (dim, &stride)| {
        end.checked_add((dim - 1).checked_mul(stride)?)
    })
}

/// The page and slot of one token, in a cache whose layers are `[pages, .., page_size, head_dim]`.
/// In a dense cache a sequence is one page, and a slot is a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) page: usize,
    pub(crate) slot: usize,
}

/// The pages that a sequence still holds in one layer. A sliding window may have freed its earliest
/// pages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeldPages<'a> {
    /// The index of `pages[0]` among all of the sequence's pages, counting the freed ones.
    pub(crate) first: usize,
    pub(crate) pages: &'a [u32],
}

impl HeldPages<'_> {
    /// Finds the page and the slot within it, for a `slot` that is counted along the sequence's
    /// pages.
    #[inline(always)]
    pub(crate) fn place(self, page_size: usize, slot: usize) -> Place {
        Place { page: self.pages[slot / page_size - self.first] as usize, slot: slot % page_size }
    }
}

/// A view as `[outer, heads, tokens, head_dim]`, with strides and start in elements. It is either
/// the keys or the values of a cache, where `outer` counts pages, or new rows to be written there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub(crate) dims: [usize; 4],
    pub(crate) strides: [usize; 4],
    pub(crate) start: usize,
}

impl Heads {
    /// `layout` has those four dimensions, or is `[outer, heads, head_dim]`, which counts as one
    /// token.
    pub(crate) fn new(layout: &Layout) -> Self {
        let (dims, strides) = match (layout.dims(), layout.stride()) {
            (&[n, h, d], &[ns, hs, ds]) => ([n, h, 1, d], [ns, hs, d, ds]),
            (&[n, h, t, d], &[ns, hs, ts, ds]) => ([n, h, t, d], [ns, hs, ts, ds]),
            _ => unreachable!("operators check ranks first"),
        };
        Self::from_parts(dims, strides, layout.start_offset())
    }

    /// Replaces the stride of each dimension of size 1 by a harmless one, because the size of the
    /// storage puts no bound on such a stride.
    fn from_parts(dims: [usize; 4], strides: [usize; 4], start: usize) -> Self {
        let harmless = [0, 0, dims[3], 1];
        let strides =
            std::array::from_fn(|at| if dims[at] == 1 { harmless[at] } else { strides[at] });
        Self { dims, strides, start }
    }

    /// The keys and the values of a layer `[pages, 2, heads, page_size, head_dim]`.
    pub(crate) fn halves(layer: &Layout) -> [Self; 2] {
        let (&[p, 2, h, s, d], &[ps, half, hs, ss, ds]) = (layer.dims(), layer.stride()) else {
            unreachable!("operators check ranks first")
        };
        [0, half]
            .map(|at| Self::from_parts([p, h, s, d], [ps, hs, ss, ds], layer.start_offset() + at))
    }

    /// The offset in the storage, in elements, of the row that `head` has at `place`.
    #[inline(always)]
    pub(crate) fn offset(&self, place: Place, head: usize) -> usize {
        let [page_stride, head_stride, slot_stride, _] = self.strides;
        self.start + place.page * page_stride + head * head_stride + place.slot * slot_stride
    }

    /// Whether the page of `place` exists, and has `count` slots from `place` on.
    pub(crate) fn holds(&self, place: Place, count: usize) -> bool {
        place.page < self.dims[0]
            && place.slot <= self.dims[2]
            && count <= self.dims[2] - place.slot
    }
}
