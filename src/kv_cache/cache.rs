//! The cache, between steps.

use candle_core::{Device, Result, Tensor};

use super::sequences::Sequences;
use super::storage::Storage;
use super::{CacheConfig, CacheError, Draft, SequenceId, Step};
use crate::error::Check;
use crate::ops::keep_accepted::{self, Moves};

/// Preallocated keys and values for a batch of sequences, each with its own length.
///
/// See the [module's page](super) for a whole step. A refused call changes nothing.
#[derive(Debug)]
pub struct KvCache {
    pub(super) storage: Storage,
    pub(super) sequences: Sequences,
}

impl KvCache {
    /// Allocates [`CacheConfig::bytes`] on `device`. The cache starts without sequences.
    ///
    /// # Errors
    /// As [`CacheConfig::bytes`], and if the memory cannot be allocated.
    ///
    /// ```
    /// use candle_core::{DType, Device};
    /// use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    ///
    /// let config = CacheConfig::new([LayerShape::new(3, 64); 30], DType::BF16, Capacity::dense(4, 512));
    /// let cache = KvCache::new(&config, &Device::Cpu)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn new(config: &CacheConfig, device: &Device) -> Result<Self> {
        Ok(Self {
            storage: Storage::new(config, device)?,
            sequences: Sequences::new(config.capacity),
        })
    }

    /// Adds an empty sequence.
    ///
    /// # Errors
    /// [`CacheError::Full`] if the cache holds as many as it can.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, Capacity::dense(2, 8));
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// let another = cache.add_sequence()?;
    /// assert_eq!(cache.length(another)?, 0);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn add_sequence(&mut self) -> std::result::Result<SequenceId, CacheError> {
        self.sequences.add()
    }

    /// Removes a sequence and frees its room.
    ///
    /// # Errors
    /// If the sequence is not in this cache. Every method refuses its handle afterwards.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, Capacity::dense(2, 8));
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// cache.remove(sequence)?;
    /// assert!(cache.length(sequence).is_err());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn remove(&mut self, sequence: SequenceId) -> Result<()> {
        self.sequences.remove(Check("KvCache::remove"), sequence)
    }

    /// How many tokens a sequence holds.
    ///
    /// # Errors
    /// If the sequence is not in this cache.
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
    /// // After a step of four tokens:
    /// assert_eq!(cache.length(sequence)?, 4);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn length(&self, sequence: SequenceId) -> Result<usize> {
        Ok(self.sequences.get(Check("KvCache::length"), sequence)?.length)
    }

    /// Keeps only the first `length` tokens of a sequence.
    ///
    /// # Errors
    /// If the sequence is not in this cache, or is shorter than that.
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
    /// cache.truncate(sequence, 3)?;
    /// assert_eq!(cache.length(sequence)?, 3);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn truncate(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        const CHECK: Check = Check("KvCache::truncate");
        let held = self.sequences.get(CHECK, sequence)?.length;
        CHECK.value(
            length <= held,
            "length",
            length,
            format_args!("at most the {held} tokens held"),
        )?;
        self.sequences.set_length(sequence, length);
        Ok(())
    }

    /// Empties a sequence. Its handle stays valid.
    ///
    /// # Errors
    /// If the sequence is not in this cache.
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
    /// cache.reset(sequence)?;
    /// assert_eq!(cache.length(sequence)?, 0);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn reset(&mut self, sequence: SequenceId) -> Result<()> {
        self.sequences.get(Check("KvCache::reset"), sequence)?;
        self.truncate(sequence, 0)
    }

    /// A sequence's keys and values in one layer, each `[heads, length, head_dim]`.
    ///
    /// They may be views into the cache, so they are good only until it next changes: keep them
    /// with `force_contiguous`. On the CPU, candle multiplies BF16 by first widening the whole
    /// storage behind a view, so convert such a view to F32 yourself before a `matmul`.
    ///
    /// # Errors
    /// If the layer or the sequence is not in this cache.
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
        const CHECK: Check = Check("KvCache::read");
        let sequence = self.sequences.get(CHECK, sequence)?;
        self.storage.read(CHECK, layer, sequence, sequence.length)
    }

    /// Begins a forward pass, in which each listed sequence brings that many new tokens.
    ///
    /// # Errors
    /// [`CacheError::Full`] if a sequence has no room, and [`CacheError::Other`] if one is listed
    /// twice or is not in this cache.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, Capacity::dense(2, 8));
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// let step = cache.begin_step(&[(sequence, 3)])?;
    /// assert_eq!(step.positions().to_vec1::<u32>()?, [0, 1, 2]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn begin_step(
        &mut self,
        new_tokens: &[(SequenceId, usize)],
    ) -> std::result::Result<Step<'_>, CacheError> {
        Step::begin(self, new_tokens)
    }

    /// Keeps the accepted draft tokens of each listed sequence in all layers, and drops the rest.
    ///
    /// This is [`keep_accepted`](super::keep_accepted) followed by a truncation to
    /// `length - drafted + accepted.len()`. Each draft's `length` must be its sequence's, which
    /// catches a draft that is applied twice or to the wrong sequence.
    ///
    /// # Errors
    /// If a sequence is listed twice or is not in this cache, or a draft does not fit it.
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
    /// use candle_decode::kv_cache::Draft;
    ///
    /// // The sequence holds 10, 11, 12, 13, of which the last three are drafts.
    /// cache.keep_accepted(&[(sequence, Draft { length: 4, drafted: 3, accepted: &[0, 2] })])?;
    /// let (keys, _) = cache.read(0, sequence)?;
    /// assert_eq!(keys.flatten_all()?.to_vec1::<f32>()?, [10., 11., 13.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn keep_accepted(&mut self, drafts: &[(SequenceId, Draft<'_>)]) -> Result<()> {
        const CHECK: Check = Check("KvCache::keep_accepted");
        self.sequences.check_distinct(CHECK, "drafts", drafts.iter().map(|&(id, _)| id))?;
        let mut moves = Moves::default();
        for (index, (id, draft)) in drafts.iter().enumerate() {
            let sequence = self.sequences.get(CHECK, *id)?;
            CHECK.value(
                draft.length == sequence.length,
                format_args!("drafts[{index}].length"),
                draft.length,
                format_args!("the sequence's length, {}", sequence.length),
            )?;
            moves.push(CHECK, index, draft, |position| sequence.place(position))?;
        }
        keep_accepted::apply(&self.storage.layers, &moves)?;
        for (id, draft) in drafts {
            self.sequences.set_length(*id, draft.length - draft.drafted + draft.accepted.len());
        }
        Ok(())
    }
}
