//! What a cache holds, and how many bytes that takes.

use candle_core::{DType, Result};

use crate::error::Check;

/// The keys of one token in one layer. Its values have the same shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerShape {
    pub(super) heads: usize,
    pub(super) head_dim: usize,
}

impl LayerShape {
    /// `heads` counts key-value heads, which grouped-query attention has fewer of than query heads.
    ///
    /// ```
    /// use candle_decode::kv_cache::LayerShape;
    ///
    /// let llama_3_8b = vec![LayerShape::new(8, 128); 32];
    /// ```
    pub const fn new(heads: usize, head_dim: usize) -> Self {
        Self { heads, head_dim }
    }
}

/// How many tokens a cache has room for, and how they are divided into pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub(super) pages: usize,
    pub(super) page_size: usize,
}

impl Capacity {
    /// Room for `sequences` sequences at a time, each in one page of `tokens` tokens.
    ///
    /// ```
    /// use candle_decode::kv_cache::Capacity;
    ///
    /// let one_long_chat = Capacity::dense(1, 32_768);
    /// ```
    pub const fn dense(sequences: usize, tokens: usize) -> Self {
        Self { pages: sequences, page_size: tokens }
    }
}

/// The description of a [`KvCache`](super::KvCache).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheConfig {
    pub(super) layers: Vec<LayerShape>,
    pub(super) dtype: DType,
    pub(super) capacity: Capacity,
}

impl CacheConfig {
    /// Layers may differ in shape. `dtype` is F32, F16 or BF16, whatever the activations' dtype.
    ///
    /// ```
    /// use candle_core::DType;
    /// use candle_decode::kv_cache::{CacheConfig, Capacity, LayerShape};
    ///
    /// let layers = [LayerShape::new(8, 128), LayerShape::new(2, 256)];
    /// let config = CacheConfig::new(layers, DType::BF16, Capacity::dense(4, 2048));
    /// ```
    pub fn new(
        layers: impl IntoIterator<Item = LayerShape>,
        dtype: DType,
        capacity: Capacity,
    ) -> Self {
        Self { layers: layers.into_iter().collect(), dtype, capacity }
    }

    /// What the keys and values will take. Nothing is allocated.
    ///
    /// # Errors
    /// If a size is 0, the total overflows, or the dtype is not a float.
    ///
    /// ```
    /// use candle_core::DType;
    /// use candle_decode::kv_cache::{CacheConfig, Capacity, LayerShape};
    ///
    /// let layers = [LayerShape::new(8, 128); 32];
    /// let config = CacheConfig::new(layers, DType::BF16, Capacity::dense(1, 8192));
    /// assert_eq!(config.bytes()?, 1 << 30);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn bytes(&self) -> Result<usize> {
        const CHECK: Check = Check("CacheConfig");
        // Positions and pages are 32-bit in the tensors that a step exposes.
        const MOST: usize = u32::MAX as usize;
        let Capacity { pages, page_size } = self.capacity;
        CHECK.float("dtype", self.dtype)?;
        CHECK.value(!self.layers.is_empty(), "layers", &self.layers, "at least one layer")?;
        for (name, size) in [("sequences", pages), ("tokens", page_size)] {
            CHECK.value((1..=MOST).contains(&size), name, size, format_args!("1 to {MOST}"))?;
        }
        let mut total = Some(0usize);
        for (index, layer) in self.layers.iter().enumerate() {
            let holds = layer.heads > 0 && layer.head_dim > 0;
            CHECK.value(holds, format_args!("layers[{index}]"), layer, "sizes of 1 or more")?;
            let factors = [pages, 2, layer.heads, page_size, layer.head_dim];
            let bytes =
                factors.into_iter().try_fold(self.dtype.size_in_bytes(), usize::checked_mul);
            total = total.zip(bytes).and_then(|(total, bytes)| total.checked_add(bytes));
        }
        total.filter(|&total| total <= isize::MAX as usize).ok_or_else(|| {
            let found = format_args!("of {pages} sequences of {page_size} tokens overflows");
            CHECK.refusal("capacity", found, format_args!("at most {} bytes in all", isize::MAX))
        })
    }
}
