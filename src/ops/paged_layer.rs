//! One layer of a cache, as the operators see it.

use candle_core::{Result, Tensor};

/// The factors by which a layer's stored keys and values are multiplied to give their true values.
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

/// A layer's memory, with the settings that kernels need to address and read it.
#[derive(Debug)]
pub(crate) struct PagedLayer {
    /// The keys and values, as `[pages, 2, heads, page_size, head_dim]`. A page is contiguous, but
    /// other layers' memory may lie between two pages.
    pub(crate) tensor: Tensor,
    /// Views of the keys and of the values. They are made once, so that an append makes no view.
    pub(crate) halves: [Tensor; 2],
    /// The index of the layer's group. All layers of a group use the same page tables.
    pub(crate) group: usize,
    /// The layer's sliding window in tokens, if it has one.
    pub(crate) window: Option<usize>,
    /// The scales of the keys and values, which are 1 unless the dtype is FP8.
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
