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
    size: Size,
    page_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Size {
    Tokens(usize),
    Bytes(usize),
    Sequences(usize),
}

/// The smallest that candle-flash-attn's paged call takes.
const DEFAULT_PAGE_SIZE: usize = 32;

impl Capacity {
    /// Room for this many tokens, rounded up to whole pages of 32, which any sequences may take.
    ///
    /// ```
    /// let shared_by_all_requests = candle_decode::kv_cache::Capacity::tokens(100_000);
    /// ```
    pub const fn tokens(tokens: usize) -> Self {
        Self { size: Size::Tokens(tokens), page_size: DEFAULT_PAGE_SIZE }
    }

    /// As many pages of 32 tokens as fit this many bytes.
    ///
    /// ```
    /// let four_gibibytes = candle_decode::kv_cache::Capacity::bytes(4 << 30);
    /// ```
    pub const fn bytes(bytes: usize) -> Self {
        Self { size: Size::Bytes(bytes), page_size: DEFAULT_PAGE_SIZE }
    }

    /// Room for `sequences` sequences at a time, each in one page of `tokens` tokens. Reading one back
    /// then never copies.
    ///
    /// ```
    /// let one_long_chat = candle_decode::kv_cache::Capacity::dense(1, 32_768);
    /// ```
    pub const fn dense(sequences: usize, tokens: usize) -> Self {
        Self { size: Size::Sequences(sequences), page_size: tokens }
    }

    /// Sets how many tokens a page holds. A sequence wastes less than one page, and attention is
    /// fastest with multiples of 32. CUDA's tensor cores need a multiple of 16.
    ///
    /// ```
    /// let small_pages = candle_decode::kv_cache::Capacity::tokens(4096).page_size(16);
    /// ```
    #[must_use]
    pub const fn page_size(self, tokens: usize) -> Self {
        Self { page_size: tokens, ..self }
    }
}

/// A checked capacity.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub(super) pages: usize,
    pub(super) page_size: usize,
    /// There are no more sequences than pages, and none has more than one.
    pub(super) dense: bool,
    pub(super) bytes: usize,
}

/// The description of a [`KvCache`](super::KvCache).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheConfig {
    pub(super) layers: Vec<LayerShape>,
    pub(super) dtype: DType,
    capacity: Capacity,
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
    /// If a size is 0, the bytes do not hold one page, the total overflows, or the dtype is not a float.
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
        Ok(self.geometry()?.bytes)
    }

    pub(super) fn geometry(&self) -> Result<Geometry> {
        const CHECK: Check = Check("CacheConfig");
        // Positions and pages are 32-bit in the tensors that a step exposes.
        const MOST: usize = u32::MAX as usize;
        let in_range = |name, size| {
            CHECK.value((1..=MOST).contains(&size), name, size, format_args!("1 to {MOST}"))
        };
        let overflow = || {
            let found = format_args!("{:?} overflows", self.capacity);
            CHECK.refusal("capacity", found, format_args!("at most {} bytes in all", isize::MAX))
        };
        let Capacity { size, page_size } = self.capacity;
        let dense = matches!(size, Size::Sequences(_));
        CHECK.float("dtype", self.dtype)?;
        CHECK.value(!self.layers.is_empty(), "layers", &self.layers, "at least one layer")?;
        in_range(if dense { "tokens" } else { "page_size" }, page_size)?;
        let mut page_bytes = 0usize;
        for (index, layer) in self.layers.iter().enumerate() {
            let holds = layer.heads > 0 && layer.head_dim > 0;
            CHECK.value(holds, format_args!("layers[{index}]"), layer, "sizes of 1 or more")?;
            let factors = [2, layer.heads, page_size, layer.head_dim];
            let bytes =
                factors.into_iter().try_fold(self.dtype.size_in_bytes(), usize::checked_mul);
            page_bytes =
                bytes.and_then(|bytes| page_bytes.checked_add(bytes)).ok_or_else(overflow)?;
        }
        let pages = match size {
            Size::Sequences(sequences) => in_range("sequences", sequences).map(|()| sequences)?,
            Size::Tokens(tokens) => {
                in_range("tokens", tokens).map(|()| tokens.div_ceil(page_size))?
            }
            Size::Bytes(bytes) => {
                let expected = format_args!("at least the {page_bytes} of one page");
                CHECK.value(bytes >= page_bytes, "bytes", bytes, expected)?;
                bytes / page_bytes
            }
        };
        if !dense {
            in_range("tokens", pages.saturating_mul(page_size))?;
        }
        let bytes = pages.checked_mul(page_bytes).filter(|&bytes| bytes <= isize::MAX as usize);
        Ok(Geometry { pages, page_size, dense, bytes: bytes.ok_or_else(overflow)? })
    }
}
