//! The plan of a compaction, which drops rejected drafts. The pool first copies the shared blocks
//! that will be written, and then moves the accepted tokens together.
//!
//! The copies write only free blocks, and a device takes all of the moves or none. The ledger
//! changes only after both, so a device that refuses either leaves the cache as it was.

use super::reservation::{Reservation, Write};
use super::sequence::Change;
use super::{Ledger, SequenceId};
use crate::error::Check;
use crate::kv_cache::CacheError;
use crate::layout::Place;
use crate::ops::keep_accepted::{Draft, Moves};

/// What one compaction will do. It holds only until its ledger changes in any other way.
#[derive(Debug)]
pub(crate) struct Compaction {
    copies: Vec<Moves>,
    reservation: Reservation,
    moves: Vec<Moves>,
    changes: Vec<(SequenceId, Change)>,
}

impl Compaction {
    /// Each group's copies on write. Each reads a shared block and writes a free one, and no two
    /// write the same block.
    pub(crate) fn copies(&self) -> &[Moves] {
        &self.copies
    }

    /// Each group's moves of accepted tokens. Once the copies have been made, no other sequence
    /// needs a block that a sequence's moves write.
    pub(crate) fn moves(&self) -> &[Moves] {
        &self.moves
    }
}

impl Ledger {
    /// Checks every draft, and plans their compaction.
    pub(crate) fn plan_compaction(
        &mut self,
        check: Check,
        drafts: &[(SequenceId, Draft<'_>)],
    ) -> Result<Compaction, CacheError> {
        self.check_distinct(check, "drafts", drafts.iter().map(|&(id, _)| id))?;
        let mut writes = Vec::new();
        let mut changes = Vec::new();
        for (index, (id, draft)) in drafts.iter().enumerate() {
            self.list_writes(check, index, *id, draft, &mut writes)?;
            let change = self.live[id].change_by_compaction(check, index, draft, &self.geometry)?;
            changes.push((*id, change));
        }
        let demand = self.demand(&writes)?;
        let reservation = self
            .reserve(demand)
            .map_err(|error| check.refusal("drafts", error, "moves that fit in memory"))?;

        let page_size = self.page_size();
        let mut moves: Vec<_> = (0..self.groups()).map(|_| Moves::default()).collect();
        for (group, moves) in moves.iter_mut().enumerate() {
            for (index, (id, draft)) in drafts.iter().enumerate() {
                let table = &self.live[id].tables()[group];
                moves.push(check, index, draft, |slot| {
                    let block = reservation.block_at(*id, group, table, slot / page_size);
                    Place { page: block as usize, slot: slot % page_size }
                })?;
            }
        }
        Ok(Compaction { copies: self.copies_on_write(&reservation), reservation, moves, changes })
    }

    /// Hands the copies over and shortens the sequences, once the copies and moves have been made.
    pub(crate) fn commit_compaction(&mut self, compaction: Compaction) {
        self.redeem(compaction.reservation);
        for (id, change) in compaction.changes {
            self.apply(id, change);
        }
    }

    /// Checks the length and the indices of `drafts[index]`, and adds the pages that it writes to
    /// `writes`.
    fn list_writes(
        &self,
        check: Check,
        index: usize,
        id: SequenceId,
        draft: &Draft<'_>,
        writes: &mut Vec<Write>,
    ) -> candle_core::Result<()> {
        let length = self.length(check, id)?;
        check.value(
            draft.length == length,
            format_args!("drafts[{index}].length"),
            draft.length,
            format_args!("the sequence's length, {length}"),
        )?;
        // These moves name pages by their indices in the sequence, because it is not yet known which
        // blocks will be replaced by copies.
        let page_size = self.page_size();
        let mut moves = Moves::default();
        moves
            .push(check, index, draft, |at| Place { page: at / page_size, slot: at % page_size })?;
        let written = moves.all().iter().flat_map(|m| [Some(m.to), m.swap.then_some(m.from)]);
        let mut written: Vec<_> = written.flatten().map(|place| place.page).collect();
        written.sort_unstable();
        written.dedup();
        writes.extend(written.into_iter().map(|page| (id, page..page + 1)));
        Ok(())
    }
}
