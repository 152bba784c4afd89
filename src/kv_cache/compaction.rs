//! Drops rejected drafts from a cache.

use super::{CacheError, Draft, KvCache, SequenceId};
use crate::error::Check;
use crate::layout::Place;
use crate::ops::keep_accepted::Moves;

impl KvCache {
    /// Keeps the accepted draft tokens of each listed sequence in all layers, and drops the rest.
    ///
    /// This is [`keep_accepted`](super::keep_accepted) followed by a truncation to
    /// `length - drafted + accepted.len()`. Each draft's `length` must be its sequence's, which
    /// catches a draft that is applied twice or to the wrong sequence.
    ///
    /// # Errors
    /// If a sequence is listed twice or is not in this cache, or a draft does not fit it. Pages that a
    /// fork shares are copied before they change, so this can also be [`CacheError::Full`].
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
    pub fn keep_accepted(&mut self, drafts: &[(SequenceId, Draft<'_>)]) -> Result<(), CacheError> {
        const CHECK: Check = Check("KvCache::keep_accepted");
        self.sequences.check_distinct(CHECK, "drafts", drafts.iter().map(|&(id, _)| id))?;
        let (mut writes, page_size) = (Vec::new(), self.page_size());
        for (index, (id, draft)) in drafts.iter().enumerate() {
            let length = self.sequences.get(CHECK, *id)?.length;
            CHECK.value(
                draft.length == length,
                format_args!("drafts[{index}].length"),
                draft.length,
                format_args!("the sequence's length, {length}"),
            )?;
            // Pages are numbered within the sequence here, since it may yet get copies of them.
            let mut moves = Moves::default();
            moves.push(CHECK, index, draft, |at| Place {
                page: at / page_size,
                slot: at % page_size,
            })?;
            let written = moves.all().iter().flat_map(|m| [Some(m.to), m.swap.then_some(m.from)]);
            let mut written: Vec<_> = written.flatten().map(|place| place.page).collect();
            written.sort_unstable();
            written.dedup();
            writes.extend(written.into_iter().map(|page| (*id, page..page + 1)));
        }
        let reservation = self.sequences.reserve(&writes)?;
        // SAFETY: the copies go from this cache's shared pages to distinct free ones.
        unsafe { self.storage.make_moves(&reservation.copies(&self.sequences)) }?;
        reservation.redeem(&mut self.sequences);

        let mut moves = Moves::default();
        for (index, (id, draft)) in drafts.iter().enumerate() {
            moves.push(CHECK, index, draft, |at| self.sequences.place(*id, at))?;
        }
        // SAFETY: the places are in each sequence's pages, and it now has those that it writes to itself.
        unsafe { self.storage.make_moves(&moves) }?;
        for &(id, Draft { length, drafted, accepted }) in drafts {
            let untouched_branch =
                self.sequences.live[&id].branch.filter(|&at| at < length - drafted);
            self.sequences.set_branch(id, untouched_branch);
            self.sequences.set_length(id, length - drafted + accepted.len());
        }
        Ok(())
    }
}
