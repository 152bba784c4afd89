//! Turns accepted indices into copies and swaps that need no temporary storage.
//!
//! Slots are counted here from a sequence's first draft.
//!
//! The rule "slot `i` receives slot `accepted[i]`" links the slots into chains and cycles. A chain
//! is made of copies, and starts by overwriting the slot whose old content nobody wants. A cycle
//! has no such slot, so it is rotated by swaps.
//!
//! ```text
//! accepted = [1, 2]     a chain:  copy 0 <- 1, then 1 <- 2
//! accepted = [1, 2, 0]  a cycle:  swap 0 <-> 1, then 1 <-> 2
//! ```

use candle_core::Result;

use super::Draft;
use crate::error::Check;
use crate::layout::Place;

/// A copy or a swap of one token's keys and values. `to` and `from` are different places.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Move {
    pub(crate) to: Place,
    pub(crate) from: Place,
    /// Whether `from` also receives what `to` held.
    pub(crate) swap: bool,
}

/// The moves of several sequences. The moves of one sequence must be made in order.
///
/// Sequences are processed in parallel, so callers must see to it that none writes a place that
/// another reads or writes. The cache does so by copying shared pages first.
#[derive(Debug, Default)]
pub(crate) struct Moves {
    /// The moves of all sequences, end to end.
    moves: Vec<Move>,
    /// The index in `moves` at which each sequence's moves end. A sequence without moves has no
    /// entry.
    ends: Vec<usize>,
}

impl Moves {
    /// Checks `draft`, which errors call `drafts[index]`, and adds its moves. `place` maps a slot
    /// of the draft's sequence to its place in the cache.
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
        // A chain starts at each destination that is no move's source. Once all chains have been
        // followed, any destination that is still unfilled lies on a cycle.
        let chain_starts = (0..accepted.len()).filter(|slot| sorted.binary_search(slot).is_err());
        let starts = chain_starts.map(|slot| (slot, false));
        for (start, swap) in starts.chain((0..accepted.len()).map(|slot| (slot, true))) {
            let mut slot = start;
            while filled.get(slot) == Some(&false) {
                filled[slot] = true;
                // The last slot of a cycle needs no move, because the swaps so far have carried the
                // start's content there.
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

    /// Adds a copy of the first `slots` slots of page `from` to page `to`. The copy is cut into
    /// pieces that each count as a sequence, so that they can run in parallel.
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

    /// How many sequences have moves. Each piece from [`Self::push_copy`] counts as one.
    pub(crate) fn sequences(&self) -> usize {
        self.ends.len()
    }

    /// The moves of one sequence. `index` counts only the sequences that have moves.
    pub(crate) fn of_sequence(&self, index: usize) -> &[Move] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.moves[start..self.ends[index]]
    }
}
