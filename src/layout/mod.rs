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

/// A place in a cache whose layers are `[pages, .., page_size, head_dim]`.
/// In a dense cache a sequence is one page, and a slot is a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) page: usize,
    pub(crate) slot: usize,
}

/// A sequence's pages in one layer, from its page of index `first` on. A window has freed the earlier ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeldPages<'a> {
    pub(crate) first: usize,
    pub(crate) pages: &'a [u32],
}

impl HeldPages<'_> {
    /// Where the sequence's token at `slot` lies.
    #[inline(always)]
    pub(crate) fn place(self, page_size: usize, slot: usize) -> Place {
        Place { page: self.pages[slot / page_size - self.first] as usize, slot: slot % page_size }
    }
}

/// A view as `[outer, heads, tokens, head_dim]`: one half of a cache, or new rows for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub(crate) dims: [usize; 4],
    pub(crate) strides: [usize; 4],
    pub(crate) start: usize,
}

impl Heads {
    /// `layout` has those four dimensions, or lacks `tokens`, which then is 1.
    pub(crate) fn new(layout: &Layout) -> Self {
        let (dims, strides) = match (layout.dims(), layout.stride()) {
            (&[n, h, d], &[ns, hs, ds]) => ([n, h, 1, d], [ns, hs, d, ds]),
            (&[n, h, t, d], &[ns, hs, ts, ds]) => ([n, h, t, d], [ns, hs, ts, ds]),
            _ => unreachable!("operators check ranks first"),
        };
        Self::from_parts(dims, strides, layout.start_offset())
    }

    /// Nothing bounds the stride of a dimension of one, so it is replaced by a harmless one.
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

    /// The offset of one head's row.
    #[inline(always)]
    pub(crate) fn offset(&self, place: Place, head: usize) -> usize {
        let [page_stride, head_stride, slot_stride, _] = self.strides;
        self.start + place.page * page_stride + head * head_stride + place.slot * slot_stride
    }

    /// Whether `count` slots from `place` on exist.
    pub(crate) fn holds(&self, place: Place, count: usize) -> bool {
        place.page < self.dims[0]
            && place.slot <= self.dims[2]
            && count <= self.dims[2] - place.slot
    }
}
