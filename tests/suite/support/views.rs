//! Views cut out of a flat tensor, whose other elements serve as guards.

use candle_core::{Result, Tensor};
use proptest::prelude::*;

/// A way to lay out a tensor of one rank: offset, permuted, padded and with gaps.
#[derive(Clone, Debug)]
pub struct View {
    start: usize,
    /// The dimensions from outermost to innermost in memory.
    order: Vec<usize>,
    /// Unused indices before and after each dimension.
    padding: Vec<(usize, usize)>,
    /// The stride of the innermost dimension.
    step: usize,
}

impl View {
    /// Favours the aligned, unit-stride layouts that take the fast paths.
    pub fn any(rank: usize) -> impl Strategy<Value = Self> {
        let natural: Vec<usize> = (0..rank).collect();
        let order = prop_oneof![3 => Just(natural.clone()), 1 => Just(natural).prop_shuffle()];
        let padding = prop::collection::vec(
            prop_oneof![2 => Just((0, 0)), 1 => (0..4usize, 0..3usize)],
            rank,
        );
        let start = prop_oneof![Just(0), Just(16), 0..70usize];
        let step = prop_oneof![4 => Just(1), 1 => 2..4usize];
        (start, order, padding, step).prop_map(|(start, order, padding, step)| Self {
            start,
            order,
            padding,
            step,
        })
    }

    /// The layout with these strides, each of which divides the one before.
    pub fn with_strides(dims: &[usize], strides: &[usize]) -> Self {
        let room =
            |axis: usize| if axis == 0 { dims[0] } else { strides[axis - 1] / strides[axis] };
        let padding = (0..dims.len()).map(|axis| (0, room(axis) - dims[axis])).collect();
        Self { start: 0, order: (0..dims.len()).collect(), padding, step: strides[dims.len() - 1] }
    }

    pub fn contiguous(rank: usize) -> Self {
        Self { start: 0, order: (0..rank).collect(), padding: vec![(0, 0); rank], step: 1 }
    }

    fn padded(&self, dims: &[usize]) -> Vec<usize> {
        let padded = |&axis: &usize| self.padding[axis].0 + dims[axis] + self.padding[axis].1;
        self.order.iter().map(padded).chain([self.step]).collect()
    }

    /// The elements that a flat tensor needs to hold the view, with guards behind it.
    pub fn room(&self, dims: &[usize]) -> usize {
        self.start + self.padded(dims).iter().product::<usize>() + 32
    }

    pub fn cut(&self, flat: &Tensor, dims: &[usize]) -> Result<Tensor> {
        let padded = self.padded(dims);
        let block = flat.narrow(0, self.start, padded.iter().product())?.reshape(padded)?;
        let block = block.narrow(dims.len(), 0, 1)?.squeeze(dims.len())?;
        let place = |axis| self.order.iter().position(|&other| other == axis).unwrap();
        let block = block.permute((0..dims.len()).map(place).collect::<Vec<_>>())?;
        (0..dims.len())
            .try_fold(block, |view, axis| view.narrow(axis, self.padding[axis].0, dims[axis]))
    }

    /// The view, in a storage of its own that `fill` makes.
    pub fn make(
        &self,
        dims: &[usize],
        fill: impl FnOnce(usize) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.cut(&fill(self.room(dims))?, dims)
    }
}

/// Row lengths on either side of every vector, warp and tile size.
pub fn row_lengths() -> impl Strategy<Value = usize> {
    let edges = (prop::sample::select(vec![4usize, 8, 16, 32, 64, 128, 256]), 0..3usize);
    prop_oneof![
        1..70usize,
        edges.prop_map(|(edge, beside)| edge + beside - 1),
        (1..20usize).prop_map(|n| 8 * n)
    ]
}
