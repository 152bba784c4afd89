//! Turns accepted indices into copies and swaps that need no temporary storage.
//!
//! "Slot `i` receives slot `accepted[i]`" links the slots into chains and cycles. A chain is copied
//! from the slot whose old content nobody wants, and a cycle is turned by swaps.

use candle_core::Result;

use super::Draft;
use crate::error::Check;
use crate::layout::Place;

/// `to` and `from` are different places.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Move {
    pub(crate) to: Place,
    pub(crate) from: Place,
    /// `from` also receives what `to` held.
    pub(crate) swap: bool,
}

/// The moves of several sequences. Those of one sequence must be made in order, and none writes a place
/// that another sequence reads or writes.
#[derive(Debug, Default)]
pub(crate) struct Moves {
    moves: Vec<Move>,
    /// Where the moves of each sequence that has any end.
    ends: Vec<usize>,
}

impl Moves {
    /// Checks `drafts[index]`, and adds its moves. `place` finds a position of its sequence.
    pub(crate) fn push(
        &mut self,
        check: Check,
        index: usize,
        draft: &Draft<'_>,
        place: impl Fn(usize) -> Place,
    ) -> Result<()> {
        let &Draft { length, drafted, accepted } = draft;
        let name = format_args!("drafts[{index}].drafted");
        check.value(
            drafted <= length,
            name,
            drafted,
            format_args!("at most the length, {length}"),
        )?;
        let mut sorted = accepted.to_vec();
        sorted.sort_unstable();
        let name = format_args!("drafts[{index}].accepted");
        if let Some(last) = sorted.last().filter(|&&last| last >= drafted) {
            let expected = format_args!("indices below the {drafted} drafted");
            return Err(check.refusal(name, format_args!("holds {last}"), expected));
        }
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(check.refusal(
                name,
                format_args!("holds {} twice", pair[0]),
                "distinct indices",
            ));
        }

        let base = length - drafted;
        let moves_before = self.moves.len();
        let mut filled = vec![false; accepted.len()];
        let chain_starts = (0..accepted.len()).filter(|slot| sorted.binary_search(slot).is_err());
        let starts = chain_starts.map(|slot| (slot, false));
        for (start, swap) in starts.chain((0..accepted.len()).map(|slot| (slot, true))) {
            let mut slot = start;
            while filled.get(slot) == Some(&false) {
                filled[slot] = true;
                // The swaps so far have carried the start's content to the last slot of a cycle.
                if accepted[slot] != start {
                    let (to, from) = (place(base + slot), place(base + accepted[slot]));
                    self.moves.push(Move { to, from, swap });
                }
                slot = accepted[slot];
            }
        }
        if self.moves.len() > moves_before {
            self.ends.push(self.moves.len());
        }
        Ok(())
    }

    /// Adds a copy of the first `slots` slots of a page, in pieces that can run side by side.
    pub(crate) fn push_copy(&mut self, to: usize, from: usize, slots: usize) {
        const SLOTS_PER_PIECE: usize = 32;
        for first in (0..slots).step_by(SLOTS_PER_PIECE) {
            self.moves.extend((first..slots.min(first + SLOTS_PER_PIECE)).map(|slot| Move {
                to: Place { page: to, slot },
                from: Place { page: from, slot },
                swap: false,
            }));
            self.ends.push(self.moves.len());
        }
    }

    pub(crate) fn all(&self) -> &[Move] {
        &self.moves
    }

    pub(crate) fn ends(&self) -> &[usize] {
        &self.ends
    }

    /// How many sequences have moves.
    pub(crate) fn sequences(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn of_sequence(&self, index: usize) -> &[Move] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.moves[start..self.ends[index]]
    }
}
