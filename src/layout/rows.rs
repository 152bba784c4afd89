//! A tensor as rows along its last dimension.
//!
//! The innermost leading dimensions are merged into one for as long as their rows are evenly
//! spaced. Usually that covers all of them, and finding a row then takes no division.
//!
//! ```text
//! dims:    [ outer_dims ...    | merged: inner_rows | len    ]
//! strides: [ outer_strides ... | inner_stride       | stride ]
//! ```

use candle_core::Layout;

/// The rows of a layout that has at least one dimension and one element.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub(crate) count: usize,
    pub(crate) len: usize,
    /// The distance between the elements of a row. It is 1 for rows of one element.
    pub(crate) stride: usize,
    start: usize,
    /// The number of evenly spaced rows in the merged dimensions.
    inner_rows: usize,
    /// The distance between those rows, in elements.
    inner_stride: usize,
    /// The leading dimensions that could not be merged, outermost first.
    outer_dims: &'a [usize],
    outer_strides: &'a [usize],
}

impl<'a> Rows<'a> {
    #[inline]
    pub(crate) fn new(layout: &'a Layout) -> Self {
        let (dims, strides) = (layout.dims(), layout.stride());
        let last = dims.len() - 1;
        let mut outer = last;
        let mut inner_rows = 1;
        let mut inner_stride = 0;
        while outer > 0 {
            let (dim, stride) = (dims[outer - 1], strides[outer - 1]);
            if inner_rows == 1 {
                inner_stride = stride;
            } else if dim > 1 && stride != inner_rows * inner_stride {
                break;
            }
            inner_rows *= dim;
            outer -= 1;
        }
        Self {
            count: dims[..last].iter().product(),
            len: dims[last],
            stride: if dims[last] == 1 { 1 } else { strides[last] },
            start: layout.start_offset(),
            inner_rows,
            inner_stride,
            outer_dims: &dims[..outer],
            outer_strides: &strides[..outer],
        }
    }

    /// The offset of the first element of row `index`.
    #[inline]
    pub(crate) fn offset(&self, index: usize) -> usize {
        assert!(index < self.count);
        if self.outer_dims.is_empty() {
            return self.start + index * self.inner_stride;
        }
        let mut offset = self.start + index % self.inner_rows * self.inner_stride;
        let mut rest = index / self.inner_rows;
        for (dim, stride) in self.outer_dims[1..].iter().zip(&self.outer_strides[1..]).rev() {
            offset += rest % dim * stride;
            rest /= dim;
        }
        offset + rest * self.outer_strides[0]
    }
}
