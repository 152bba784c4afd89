//! A tensor as rows along its last dimension.

use candle_core::Layout;

/// The rows of a layout that has at least one dimension and one element.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub(crate) count: usize,
    pub(crate) len: usize,
    /// Between the elements of a row.
    pub(crate) stride: usize,
    start: usize,
    /// The innermost leading dimensions merge into runs of evenly spaced rows, so that finding a
    /// row usually takes no division.
    run_len: usize,
    run_stride: usize,
    outer_dims: &'a [usize],
    outer_strides: &'a [usize],
}

impl<'a> Rows<'a> {
    #[inline]
    pub(crate) fn new(layout: &'a Layout) -> Self {
        let (dims, strides) = (layout.dims(), layout.stride());
        let last = dims.len() - 1;
        let (mut outer, mut run_len, mut run_stride) = (last, 1, 0);
        while outer > 0 {
            let (dim, stride) = (dims[outer - 1], strides[outer - 1]);
            if run_len == 1 {
                run_stride = stride;
            } else if dim > 1 && stride != run_len * run_stride {
                break;
            }
            run_len *= dim;
            outer -= 1;
        }
        Self {
            count: dims[..last].iter().product(),
            len: dims[last],
            stride: if dims[last] == 1 { 1 } else { strides[last] },
            start: layout.start_offset(),
            run_len,
            run_stride,
            outer_dims: &dims[..outer],
            outer_strides: &strides[..outer],
        }
    }

    /// The offset of the first element of row `index`.
    #[inline]
    pub(crate) fn offset(&self, index: usize) -> usize {
        assert!(index < self.count);
        if self.outer_dims.is_empty() {
            return self.start + index * self.run_stride;
        }
        let mut offset = self.start + index % self.run_len * self.run_stride;
        let mut rest = index / self.run_len;
        for (dim, stride) in self.outer_dims[1..].iter().zip(&self.outer_strides[1..]).rev() {
            offset += rest % dim * stride;
            rest /= dim;
        }
        offset + rest * self.outer_strides[0]
    }
}
