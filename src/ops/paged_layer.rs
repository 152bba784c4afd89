//! One layer of a cache, as the operators see it.

use candle_core::{Result, Tensor};

/// What a layer's stored keys and values are multiplied by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scales {
    pub(crate) keys: f32,
    pub(crate) values: f32,
}

impl Scales {
    pub(crate) const ONE: Self = Self { keys: 1.0, values: 1.0 };

    pub(crate) fn both(self) -> [f32; 2] {
        [self.keys, self.values]
    }
}

impl PartialEq for Scales {
    fn eq(&self, other: &Self) -> bool {
        self.both().map(f32::to_bits) == other.both().map(f32::to_bits)
    }
}

impl Eq for Scales {}

#[derive(Debug)]
pub(crate) struct PagedLayer {
    /// `[pages, 2, heads, page_size, head_dim]`. A page is contiguous, but other layers may lie between two.
    pub(crate) tensor: Tensor,
    /// The views of its keys and its values, which are made once so that appending makes none.
    pub(crate) halves: [Tensor; 2],
    /// The group of layers whose lists of pages it follows.
    pub(crate) group: usize,
    pub(crate) window: Option<usize>,
    /// These are 1 unless the dtype is FP8.
    pub(crate) scales: Scales,
}

impl PagedLayer {
    pub(crate) fn new(
        tensor: Tensor,
        group: usize,
        window: Option<usize>,
        scales: Scales,
    ) -> Result<Self> {
        let half = |index| tensor.narrow(1, index, 1)?.squeeze(1);
        Ok(Self { halves: [half(0)?, half(1)?], tensor, group, window, scales })
    }
}
