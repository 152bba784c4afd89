//! One forward pass over the cache.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{CacheError, KvCache, SequenceId};
use crate::error::Check;

use crate::ops::scatter::{Places, write_runs};

/// A forward pass that is under way: see [`KvCache::begin_step`].
///
/// Its tokens are packed in the order of its sequences, without padding. Only [`Step::commit`]
/// advances their lengths, so a step that is dropped leaves the cache as it was.
#[derive(Debug)]
#[must_use = "a step changes nothing until it is committed"]
pub struct Step<'a> {
    cache: &'a mut KvCache,
    sequences: Vec<StepSequence>,
    positions: Tensor,
    /// Of each token.
    places: Places,
    /// For each layer.
    appended: Vec<bool>,
}

/// A sequence's share of a [`Step`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepSequence {
    /// The sequence.
    pub id: SequenceId,
    /// Its length before the step.
    pub past: usize,
    /// Where its new tokens stand among the step's.
    pub tokens: Range<usize>,
}

impl StepSequence {
    fn length(&self) -> usize {
        self.past + self.tokens.len()
    }
}

impl<'a> Step<'a> {
    pub(super) fn begin(
        cache: &'a mut KvCache,
        new_tokens: &[(SequenceId, usize)],
    ) -> std::result::Result<Self, CacheError> {
        const CHECK: Check = Check("KvCache::begin_step");
        cache.sequences.check_distinct(
            CHECK,
            "new_tokens",
            new_tokens.iter().map(|&(id, _)| id),
        )?;
        let mut sequences = Vec::with_capacity(new_tokens.len());
        let (mut positions, mut places) = (Vec::new(), Vec::new());
        for &(id, new) in new_tokens {
            let sequence = cache.sequences.get(CHECK, id)?;
            let past = sequence.length;
            cache.sequences.check_room(id, past, new)?;
            sequences.push(StepSequence { id, past, tokens: places.len()..places.len() + new });
            positions.extend((past..past + new).map(|position| position as u32));
            places.extend((past..past + new).map(|position| sequence.place(position)));
        }
        let device = cache.storage.device();
        let positions = match positions.len() {
            // Metal has no empty buffers.
            0 => Tensor::new(&[0u32], device)?.narrow(0, 0, 0)?,
            tokens => Tensor::from_vec(positions, tokens, device)?,
        };
        let places = Places::for_many_calls(places, device)?;
        let appended = vec![false; cache.storage.layers.len()];
        Ok(Self { cache, sequences, positions, places, appended })
    }

    /// The step's sequences, in the order in which their tokens are packed.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, Capacity::dense(2, 8));
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// let other = cache.add_sequence()?;
    /// let step = cache.begin_step(&[(sequence, 3), (other, 1)])?;
    /// assert_eq!(step.sequences()[1].tokens, 3..4);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn sequences(&self) -> &[StepSequence] {
        &self.sequences
    }

    /// Each token's position in its own sequence, as `[tokens]` in U32 on the cache's device.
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
    /// // The first sequence holds four tokens already.
    /// let other = cache.add_sequence()?;
    /// let step = cache.begin_step(&[(sequence, 1), (other, 2)])?;
    /// assert_eq!(step.positions().to_vec1::<u32>()?, [4, 0, 1]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn positions(&self) -> &Tensor {
        &self.positions
    }

    /// Writes a layer's new keys and values, each any view of `[tokens, heads, head_dim]`.
    ///
    /// They are F32, F16 or BF16, and are converted to the cache's dtype. They count as detached: no
    /// gradient flows to them. Appending to a layer again replaces what this step wrote there.
    ///
    /// # Errors
    /// If the layer does not exist, or a shape, dtype or device does not fit.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, Capacity::dense(2, 8));
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// let mut step = cache.begin_step(&[(sequence, 2)])?;
    /// let k = Tensor::ones((2, 1, 1), DType::BF16, &Device::Cpu)?;
    /// step.append(0, &k, &k.neg()?)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn append(&mut self, layer: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        const CHECK: Check = Check("Step::append");
        let [keys, values] = self.cache.storage.halves(CHECK, layer)?;
        let (_, heads, _, head_dim) = keys.dims4()?;
        for (name, new) in [("k", k), ("v", v)] {
            CHECK.shape(name, new, &[self.places.len(), heads, head_dim])?;
            CHECK.float(name, new.dtype())?;
            CHECK.same_device(name, new, keys)?;
        }
        write_runs([keys, values], [k, v], &self.places)?;
        self.appended[layer] = true;
        Ok(())
    }

    /// [`KvCache::read`] with this step's tokens included.
    ///
    /// # Errors
    /// If the layer has not been appended to yet, or the sequence is not in the cache.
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
    /// // The sequence holds four tokens already.
    /// let mut step = cache.begin_step(&[(sequence, 1)])?;
    /// let k = Tensor::ones((1, 1, 1), DType::F32, &Device::Cpu)?;
    /// step.append(0, &k, &k)?;
    /// assert_eq!(step.read(0, sequence)?.0.dims(), [1, 5, 1]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn read(&self, layer: usize, sequence: SequenceId) -> Result<(Tensor, Tensor)> {
        const CHECK: Check = Check("Step::read");
        let appended = self.appended.get(layer) == Some(&true);
        CHECK.value(appended, "layer", layer, "a layer that this step has appended to")?;
        let held = self.cache.sequences.get(CHECK, sequence)?;
        let in_step = self.sequences.iter().find(|share| share.id == sequence);
        self.cache.storage.read(
            CHECK,
            layer,
            held,
            in_step.map_or(held.length, StepSequence::length),
        )
    }

    /// Ends the step, and advances the lengths of its sequences.
    ///
    /// # Errors
    /// If a layer has not been appended to, since it would hold stale data. The step is dropped then.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, Capacity::dense(2, 8));
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// let mut step = cache.begin_step(&[(sequence, 1)])?;
    /// let k = Tensor::ones((1, 1, 1), DType::F32, &Device::Cpu)?;
    /// step.append(0, &k, &k)?;
    /// step.commit()?;
    /// assert_eq!(cache.length(sequence)?, 1);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn commit(self) -> Result<()> {
        let missing = self.appended.iter().position(|appended| !appended);
        if let Some(layer) = missing.filter(|_| self.places.len() > 0) {
            let found = format_args!("{layer} has no new keys and values");
            return Err(Check("Step::commit").refusal("layer", found, "an append to every layer"));
        }
        for sequence in &self.sequences {
            self.cache.sequences.set_length(sequence.id, sequence.length());
        }
        Ok(())
    }
}
