//! Reading a sequence's keys and values back as tensors, between steps.

use candle_core::{Result, Tensor};

use super::{KvCache, SequenceId};
use crate::error::Check;
use crate::layout::HeldPages;

impl KvCache {
    /// A sequence's keys and values in one layer, each `[heads, length, head_dim]`.
    ///
    /// If one page holds them, they are views of the cache. Such views are valid only until the
    /// cache next changes, and forks share them: do not write them, and copy them with
    /// `force_contiguous` to keep them. On the CPU, candle multiplies BF16 by first widening the
    /// whole storage behind a view, so convert such a view to F32 yourself before a `matmul`. An
    /// FP8 cache gives copies in F32, with its scales applied.
    ///
    /// # Errors
    /// If the layer or the sequence is not in this cache, the layer's window has freed some of the
    /// pages, or a copy does not fit in memory.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, Capacity::dense(2, 8));
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// # let rows = Tensor::new(&[10f32, 11., 12., 13.], &Device::Cpu)?.reshape((4, 1, 1))?;
    /// # let mut step = cache.begin_step(&[(sequence, 4)])?;
    /// # step.append(0, &rows, &rows)?;
    /// # step.commit()?;
    /// let (keys, values) = cache.read(0, sequence)?;
    /// assert_eq!(keys.flatten_all()?.to_vec1::<f32>()?, [10., 11., 12., 13.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn read(&self, layer: usize, sequence: SequenceId) -> Result<(Tensor, Tensor)> {
        self.read_as(Check("KvCache::read"), layer, sequence, 0)
    }

    /// [`KvCache::read`] without the first `start` tokens, whose pages a windowed layer may have freed.
    ///
    /// # Errors
    /// As [`KvCache::read`], and if `start` is past the sequence's end.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let capacity = Capacity::tokens(16).page_size(2);
    /// # let config = CacheConfig::new([LayerShape::new(1, 1).window(3)], DType::F32, capacity);
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// # let rows = Tensor::new(&[10f32, 11., 12., 13.], &Device::Cpu)?.reshape((4, 1, 1))?;
    /// # let mut step = cache.begin_step(&[(sequence, 4)])?;
    /// # step.append(0, &rows, &rows)?;
    /// # step.commit()?;
    /// // With a window of three, the next token sees only the last two of 10, 11, 12, 13.
    /// let (keys, _values) = cache.read_from(0, sequence, 2)?;
    /// assert_eq!(keys.flatten_all()?.to_vec1::<f32>()?, [12., 13.]);
    /// assert!(cache.read(0, sequence).is_err());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn read_from(
        &self,
        layer: usize,
        sequence: SequenceId,
        start: usize,
    ) -> Result<(Tensor, Tensor)> {
        self.read_as(Check("KvCache::read_from"), layer, sequence, start)
    }

    pub(super) fn read_as(
        &self,
        check: Check,
        layer: usize,
        sequence: SequenceId,
        start: usize,
    ) -> Result<(Tensor, Tensor)> {
        let length = self.ledger.length(check, sequence)?;
        let group = self.pool.layer(check, layer)?.group;
        let (first, blocks) = self.ledger.block_table(check, sequence, group)?;
        self.pool.read(check, layer, HeldPages { first, pages: &blocks }, start..length)
    }
}
