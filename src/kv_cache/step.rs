//! `Step`, one forward pass over the cache. Beginning it reserves pages and packs the new tokens,
//! and committing it hands those pages to the sequences.

use std::collections::{HashMap, TryReserveError};
use std::ops::Range;
use std::sync::OnceLock;

use candle_core::{Result, Tensor};

use super::branches::Branches;
use super::overruns::Overruns;
use super::reservation::Reservation;
use super::sequences::Change;
use super::{CacheError, KvCache, SequenceId};
use crate::error::Check;
use crate::ops::packing::Packing;
use crate::{DraftTree, Rope};

/// A forward pass that is under way: see [`KvCache::begin_step`].
///
/// Its tokens are packed in the order of its sequences, without padding. Only [`Step::commit`]
/// advances their lengths, so a step that is dropped leaves every sequence as it was. It may still have
/// overwritten [saved pages](super::SavedPage), if no others were free.
///
/// A step may move to another thread, as may its cache. Under `Device::new_cuda`, where each thread has a
/// stream of its own, its calls are still ordered after those before.
#[derive(Debug)]
#[must_use = "a step changes nothing until it is committed"]
pub struct Step<'a> {
    pub(super) cache: &'a mut KvCache,
    sequences: Vec<StepSequence>,
    pub(super) packing: Packing,
    reservation: Reservation,
    /// The change that the commit makes to each of `sequences`.
    changes: Vec<Change>,
    /// Each sequence's index in `sequences`. The map is built when a call first needs it.
    indices: OnceLock<HashMap<SequenceId, usize>>,
    /// For each layer, whether it has this step's keys and values.
    pub(super) appended: Vec<bool>,
    pub(super) overruns: Overruns,
}

/// A sequence's part of a [`Step`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepSequence {
    /// The sequence.
    pub id: SequenceId,
    /// Its length before the step.
    pub past: usize,
    /// Where its new tokens stand among the step's.
    pub tokens: Range<usize>,
    /// How many of those, at their end, are drafts.
    pub drafts: usize,
}

impl<'a> Step<'a> {
    /// Begins a step. Each item of `new_tokens` is a sequence, its number of new tokens, and the
    /// tree of the drafts at their end.
    pub(super) fn begin<'t>(
        cache: &'a mut KvCache,
        check: Check,
        new_tokens: impl Iterator<Item = (SequenceId, usize, &'t DraftTree)> + Clone,
    ) -> std::result::Result<Self, CacheError> {
        for (index, (_, new, tree)) in new_tokens.clone().enumerate() {
            let expected = format_args!("at least the {} drafts of its tree", tree.len());
            check.value(new >= tree.len(), format_args!("new_tokens[{index}].1"), new, expected)?;
        }
        let demand = cache
            .sequences
            .demand_of_step(check, new_tokens.clone().map(|(id, new, _)| (id, new)))?;
        let tokens: usize = new_tokens.clone().map(|(_, new, _)| new).sum();
        check.value(
            u32::try_from(tokens).is_ok(),
            "new_tokens",
            tokens,
            "a sum that fits 32 bits",
        )?;

        let out_of_memory = |error: TryReserveError| {
            let expected = format_args!("a step that fits in memory ({error})");
            check.refusal("new_tokens", format_args!("add up to {tokens}"), expected)
        };
        let groups = cache.sequences.groups();
        let page_size = cache.page_size();
        let mut packing = Packing::new(groups, page_size);
        let pages = new_tokens.clone().map(|(id, new, _)| {
            // The first group has the longest window, and so the most pages.
            cache.sequences.live[&id].lists[0].held().len() + new.div_ceil(page_size)
        });
        packing.make_room(tokens, pages.sum()).map_err(out_of_memory)?;
        let reservation = cache.sequences.reserve(demand).map_err(out_of_memory)?;

        let mut sequences = Vec::new();
        let mut changes = Vec::new();
        for (id, new, tree) in new_tokens {
            let past = cache.sequences.live[&id].length;
            let length = past + new;
            let first_draft = length - tree.len();
            sequences.push(StepSequence {
                id,
                past,
                tokens: packing.tokens()..packing.tokens() + new,
                drafts: tree.len(),
            });
            packing.push(past..length, tree, |group, pages| {
                reservation.list_pages(&cache.sequences, id, group, pages)
            });
            changes.push(Change {
                length,
                sure: (first_draft > past).then_some(first_draft),
                branches: Branches::new(tree, first_draft),
                first_moved: None,
            });
        }
        cache.storage.forget_step_table()?;
        // SAFETY: each copy reads a shared page of this cache and writes a free page of it. No two
        // claims have the same page, and no sequence uses a free one.
        unsafe { cache.storage.make_moves(&reservation.copies(&cache.sequences)) }?;
        let appended = vec![false; cache.storage.layers.len()];
        let indices = OnceLock::new();
        let overruns = Overruns::Refused;
        Ok(Self { cache, sequences, packing, reservation, changes, indices, appended, overruns })
    }

    /// A sequence's index among the step's sequences, if it takes part in the step.
    pub(super) fn index_of(&self, sequence: SequenceId) -> Option<usize> {
        let all = || self.sequences.iter().map(|member| member.id).zip(0..).collect();
        self.indices.get_or_init(all).get(&sequence).copied()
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

    /// [`Rope::apply`] at this step's positions.
    ///
    /// # Errors
    /// If a shape, dtype or device does not fit, or a position is past the RoPE tables.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let capacity = Capacity::tokens(16).page_size(4);
    /// # let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, capacity);
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// let angles = Tensor::new(&[[0f32], [1.]], &Device::Cpu)?;
    /// let rope = candle_decode::Rope::halves(&angles.cos()?, &angles.sin()?)?;
    /// let step = cache.begin_step(&[(sequence, 2)])?;
    /// let q = Tensor::ones((2, 8, 2), DType::F32, &Device::Cpu)?;
    /// assert_eq!(step.rotate(&rope, &q)?.dims(), [2, 8, 2]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn rotate(&self, rope: &Rope, x: &Tensor) -> Result<Tensor> {
        self.rotate_as(Check("Step::rotate"), rope, ("x", x))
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
        self.append_as(Check("Step::append"), layer, [k, v])
    }

    /// Ends the step, and advances the lengths of its sequences. Windowed layers give back the pages that
    /// only earlier tokens could see.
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
        self.commit_and_release().map(drop)
    }

    /// [`Step::commit`] that also returns the cache, for the rest of the step's borrow.
    pub(crate) fn commit_and_release(self) -> Result<&'a mut KvCache> {
        self.check_complete(Check("Step::commit"))?;
        let sequences = &mut self.cache.sequences;
        self.reservation.redeem(sequences);
        for (member, change) in self.sequences.iter().zip(self.changes) {
            sequences.advance(member.id, change);
        }
        Ok(self.cache)
    }

    /// Checks that every layer has been appended to, unless the step has no tokens. Nothing else
    /// can make a commit fail.
    pub(crate) fn check_complete(&self, check: Check) -> Result<()> {
        let missing = self.appended.iter().position(|appended| !appended);
        let Some(layer) = missing.filter(|_| self.packing.tokens() > 0) else { return Ok(()) };
        let found = format_args!("{layer} has no new keys and values");
        Err(check.refusal("layer", found, "an append to every layer"))
    }
}
