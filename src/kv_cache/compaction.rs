//! Compaction, which drops rejected drafts from a cache. It checks every draft, copies the shared
//! pages that will be written, moves the accepted tokens together, and shortens the sequences.

use super::reservation::Write;
use super::sequences::Change;
use super::{CacheError, Draft, KvCache, SequenceId};
use crate::error::Check;
use crate::layout::Place;
use crate::ops::keep_accepted::Moves;

const CHECK: Check = Check("KvCache::keep_accepted");

impl KvCache {
    /// Keeps the accepted draft tokens of each listed sequence in all layers, and drops the rest.
    ///
    /// This is [`keep_accepted`](super::keep_accepted) followed by a truncation to
    /// `length - drafted + accepted.len()`. Each draft's `length` must be its sequence's, which
    /// catches a draft that is applied twice or to the wrong sequence. Once no branches are left, all of the
    /// sequence's tokens count as sure to stay, so its windows move on.
    ///
    /// # Errors
    /// If a sequence is listed twice or is not in this cache, or a draft does not fit it. If the call would
    /// settle a branching tree on tokens that are not one of its paths, or go back further than
    /// [`KvCache::truncate`] could. Pages that a fork shares are copied before they change, so this can also be
    /// [`CacheError::Full`].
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
        self.sequences.check_distinct(CHECK, "drafts", drafts.iter().map(|&(id, _)| id))?;
        let mut writes = Vec::new();
        let mut changes = Vec::new();
        for (index, (id, draft)) in drafts.iter().enumerate() {
            changes.push(self.check_draft(index, *id, draft, &mut writes)?);
        }
        let demand = self.sequences.demand(&writes)?;
        let reservation = self
            .sequences
            .reserve(demand)
            .map_err(|error| CHECK.refusal("drafts", error, "moves that fit in memory"))?;
        // SAFETY: each copy reads a shared page of this cache and writes a free page of it. No two
        // claims have the same page, and no sequence uses a free one.
        unsafe { self.storage.make_moves(&reservation.copies(&self.sequences)) }?;
        reservation.redeem(&mut self.sequences);

        let mut moves: Vec<_> = (0..self.sequences.groups()).map(|_| Moves::default()).collect();
        for (group, moves) in moves.iter_mut().enumerate() {
            for (index, (id, draft)) in drafts.iter().enumerate() {
                moves.push(CHECK, index, draft, |at| self.sequences.place(*id, group, at))?;
            }
        }
        // SAFETY: each sequence's places lie in its own pages of this cache. After the copies
        // above, it is the only owner of every page that it writes.
        unsafe { self.storage.make_moves(&moves) }?;
        for ((id, _), change) in drafts.iter().zip(changes) {
            self.sequences.apply(*id, change);
        }
        Ok(())
    }

    /// Checks `drafts[index]`, and adds the pages that it writes to `writes`. Returns the change
    /// that it makes to its sequence.
    fn check_draft(
        &self,
        index: usize,
        id: SequenceId,
        draft: &Draft<'_>,
        writes: &mut Vec<Write>,
    ) -> candle_core::Result<Change> {
        let sequence = self.sequences.get(CHECK, id)?;
        let page_size = self.page_size();
        CHECK.value(
            draft.length == sequence.length,
            format_args!("drafts[{index}].length"),
            draft.length,
            format_args!("the sequence's length, {}", sequence.length),
        )?;
        // These moves name pages by their indices in the sequence, not by their numbers, because
        // shared pages may yet be replaced by copies.
        let mut moves = Moves::default();
        moves
            .push(CHECK, index, draft, |at| Place { page: at / page_size, slot: at % page_size })?;
        let base = draft.length - draft.drafted;
        let length = base + draft.accepted.len();
        let max_drafted = draft.length - self.sequences.shortest_length(sequence);
        CHECK.value(
            length == 0 || draft.drafted <= max_drafted,
            format_args!("drafts[{index}].drafted"),
            draft.drafted,
            format_args!("at most {max_drafted}, since a window has freed earlier pages"),
        )?;
        let branches = sequence.branches.as_ref().map(|tree| tree.after(CHECK, index, draft));
        let branches = branches.transpose()?.flatten();

        let written = moves.all().iter().flat_map(|m| [Some(m.to), m.swap.then_some(m.from)]);
        let mut written: Vec<_> = written.flatten().map(|place| place.page).collect();
        written.sort_unstable();
        written.dedup();
        writes.extend(written.into_iter().map(|page| (id, page..page + 1)));
        let first_moved = (0..draft.accepted.len()).find(|&at| draft.accepted[at] != at);
        let sure = branches.is_none().then_some(length);
        Ok(Change { length, sure, branches, first_moved: first_moved.map(|at| base + at) })
    }
}
