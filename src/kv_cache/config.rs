//! The description of a cache: its layers' shapes, its dtype and its capacity. `CacheConfig::plan`
//! checks that description, and works out the number of pages and the bytes that they take.

use candle_core::{DType, Result};

use super::groups::Groups;
use crate::error::Check;
use crate::ops::paged_layer::Scales;

/// The shape of one token's keys in one layer. Its values have the same shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerShape {
    pub(super) heads: usize,
    pub(super) head_dim: usize,
    pub(super) window: Option<usize>,
    pub(super) scales: Scales,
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
        Self { heads, head_dim, window: None, scales: Scales::ONE }
    }

    /// Says that the layer's tokens see at most this many positions, their own included.
    ///
    /// The layer then gives back each page that no later token can see, for any layer to take.
    /// [`Attention`](crate::nn::Attention) over it has this window, unless it is given a shorter
    /// one. A sequence holds all of a step's tokens until the commit, so feed long prompts in
    /// chunks, as the scheduler does. A dense cache frees nothing.
    ///
    /// ```
    /// use candle_decode::kv_cache::LayerShape;
    ///
    /// let shape = LayerShape::new(4, 256);
    /// let gemma_3_4b = (1..=34).map(|layer| if layer % 6 == 0 { shape } else { shape.window(1024) });
    /// ```
    #[must_use]
    pub const fn window(self, tokens: usize) -> Self {
        Self { window: Some(tokens), ..self }
    }

    /// Sets the scales of an FP8 cache, which are 1 by default. Caches of other dtypes ignore them.
    ///
    /// An element is divided by its scale and rounded to the nearest [`DType::F8E4M3`], with ties to even.
    /// Quotients beyond ±448 saturate, infinities too, and NaN stays NaN. Attention and `read` multiply by the
    /// scale again. These are the `k_scale` and `v_scale` of a calibrated checkpoint, from 1e-20 to 1e20.
    ///
    /// ```
    /// use candle_core::DType;
    /// use candle_decode::kv_cache::{CacheConfig, Capacity, LayerShape};
    ///
    /// let layers = [LayerShape::new(8, 128).scales(0.25, 0.5); 32];
    /// let config = CacheConfig::new(layers, DType::F8E4M3, Capacity::tokens(8192));
    /// assert_eq!(config.bytes()?, 512 << 20);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub const fn scales(self, keys: f32, values: f32) -> Self {
        Self { scales: Scales { keys, values }, ..self }
    }

    /// The number of elements in one token's keys.
    pub(super) fn width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The window, or `usize::MAX` without one.
    pub(super) fn reach(&self) -> usize {
        self.window.unwrap_or(usize::MAX)
    }

    fn check(&self, check: Check, index: usize) -> Result<()> {
        let has_sizes = self.heads > 0 && self.head_dim > 0 && self.reach() > 0;
        check.value(has_sizes, format_args!("layers[{index}]"), self, "sizes of 1 or more")?;
        let has_scales = self.scales.both().iter().all(|scale| (1e-20..=1e20).contains(scale));
        let name = format_args!("layers[{index}].scales");
        check.value(has_scales, name, self.scales, "values from 1e-20 to 1e20")
    }
}

/// How many tokens a cache has room for in every layer, and how they are divided into pages.
///
/// All layers draw on the same memory, so the pages that [windowed](LayerShape::window) layers give
/// back let the other layers hold more tokens than this capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    size: Size,
    page_size: usize,
}

/// The unit in which the user gave a capacity. `Sequences` makes the cache dense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Size {
    Tokens(usize),
    Bytes(usize),
    Sequences(usize),
}

/// This is the smallest page size that candle-flash-attn's paged call accepts.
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

/// A capacity that has been checked and converted to pages.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    /// The pool has this many pages for each group of layers.
    pub(super) pages: usize,
    pub(super) page_size: usize,
    /// Whether the cache is dense. It then has no more sequences than pages, and no sequence has
    /// more than one page.
    pub(super) dense: bool,
    /// The size of all keys and values together.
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
    /// Layers may differ in shape. `dtype` is F32, F16, BF16 or F8E4M3, whatever the activations' dtype.
    /// Finite values saturate in F16, and [`LayerShape::scales`] describes FP8.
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

    /// How many bytes the keys and values will take. This call allocates no cache.
    ///
    /// # Errors
    /// If a size is 0, the bytes do not hold one page, the total overflows, a scale is out of range, or
    /// the dtype is not one of the four.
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
        Ok(self.plan()?.0.bytes)
    }

    /// Checks the configuration, divides the layers into groups, and counts the pages.
    pub(super) fn plan(&self) -> Result<(Geometry, Groups)> {
        const CHECK: Check = Check("CacheConfig");
        // Positions and pages are 32-bit in the tensors that a step exposes.
        const MAX_SIZE: usize = u32::MAX as usize;
        let in_range = |name, size| {
            CHECK.value((1..=MAX_SIZE).contains(&size), name, size, format_args!("1 to {MAX_SIZE}"))
        };
        let overflow = || {
            let found = format_args!("{:?} overflows", self.capacity);
            CHECK.refusal("capacity", found, format_args!("at most {} bytes in all", isize::MAX))
        };
        let Capacity { size, page_size } = self.capacity;
        let dense = matches!(size, Size::Sequences(_));
        if !matches!(self.dtype, DType::F32 | DType::F16 | DType::BF16 | DType::F8E4M3) {
            return Err(CHECK.wrong_dtype("dtype", self.dtype, "F32, F16, BF16 or F8E4M3"));
        }
        CHECK.value(!self.layers.is_empty(), "layers", &self.layers, "at least one layer")?;
        in_range(if dense { "tokens" } else { "page_size" }, page_size)?;
        for (index, layer) in self.layers.iter().enumerate() {
            layer.check(CHECK, index)?;
            layer.heads.checked_mul(layer.head_dim).ok_or_else(overflow)?;
        }
        let groups = match dense {
            true => Groups::single(&self.layers, usize::MAX),
            false => Groups::by_window(&self.layers),
        };
        let width = groups.widths.iter().try_fold(0usize, |sum, &width| sum.checked_add(width));
        // A page of the capacity holds keys and values (hence the 2) for every group.
        let factors = [2, page_size, groups.windows.len(), self.dtype.size_in_bytes()];
        let page_bytes = width
            .and_then(|width| factors.into_iter().try_fold(width, usize::checked_mul))
            .ok_or_else(overflow)?;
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
            in_range("pages", pages.saturating_mul(groups.windows.len()))?;
        }
        let bytes = pages.checked_mul(page_bytes).filter(|&bytes| bytes <= isize::MAX as usize);
        Ok((Geometry { pages, page_size, dense, bytes: bytes.ok_or_else(overflow)? }, groups))
    }
}
