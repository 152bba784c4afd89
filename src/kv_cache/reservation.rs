//! Finds pages for a write, without yet changing who owns them.
//!
//! A step keeps the cache borrowed, so nothing else can take those pages before it is committed,
//! and a step that is dropped has nothing to undo. There are three stages: `demand` counts the
//! pages, `reserve` chooses them, and `redeem` hands them to the sequences.
//!
//! One effect outlasts a dropped step: a free page that a prefix cache had saved is lost to that
//! cache once `reserve` chooses it, since the step may already have written it.

use std::collections::TryReserveError;
use std::ops::Range;

use super::sequences::Sequences;
use super::{CacheError, SequenceId};
use crate::error::Check;
use crate::ops::keep_accepted::Moves;

/// The maximum length of a sequence in a cache with windows. Kernels reach a windowed layer's pages
/// through a signed 32-bit origin: the offset of the page table less the number of freed pages. With
/// pages of one token, that number is nearly the sequence's length.
pub(super) const MAX_WINDOWED_LENGTH: usize = 1 << 31;

/// A sequence, and the indices of the pages that it is about to write in every group. The indices
/// of any pages that it does not have yet come last.
pub(super) type Write = (SequenceId, Range<usize>);

/// One entry in one of a sequence's lists of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    sequence: SequenceId,
    group: usize,
    index: usize,
}

/// The pages that some writes need. A demand is made only if the cache has that many free.
pub(super) struct Demand {
    /// The pages that can be written without being copied first.
    in_place: Vec<u32>,
    /// The entries whose pages are shared, and have to be copied first.
    copied: Vec<Entry>,
    /// The indices at which sequences need new pages, past the ends of their lists.
    appended: Vec<Write>,
    /// The number of free pages that the copied and the appended entries take, over all groups.
    pages: usize,
}

/// A free page that will stand at an entry, in place of a shared one or at the list's end.
#[derive(Clone, Copy, Debug)]
struct Claim {
    entry: Entry,
    page: u32,
}

/// The free pages that have been chosen for a demand, sorted by their entries.
#[derive(Debug)]
pub(super) struct Reservation(Vec<Claim>);

impl Reservation {
    /// Appends to `pages` those that a sequence will hold in a group once the reservation is
    /// redeemed. Returns the index of the first of them in the sequence.
    pub(super) fn list_pages(
        &self,
        sequences: &Sequences,
        sequence: SequenceId,
        group: usize,
        pages: &mut Vec<u32>,
    ) -> usize {
        let list = &sequences.live[&sequence].lists[group];
        let start = pages.len();
        pages.extend(list.held());
        let owner = |claim: &Claim| (claim.entry.sequence, claim.entry.group);
        let claims = &self.0[self.0.partition_point(|claim| owner(claim) < (sequence, group))..];
        for claim in claims.iter().take_while(|claim| owner(claim) == (sequence, group)) {
            match pages.get_mut(start + (claim.entry.index - list.first())) {
                Some(shared) => *shared = claim.page,
                None => pages.push(claim.page),
            }
        }
        list.first()
    }

    /// For each group, the copies that fill the claimed pages from the shared pages that they
    /// replace.
    pub(super) fn copies(&self, sequences: &Sequences) -> Vec<Moves> {
        let page_size = sequences.geometry.page_size;
        let mut moves: Vec<_> = (0..sequences.groups()).map(|_| Moves::default()).collect();
        for &Claim { entry, page } in &self.0 {
            let sequence = &sequences.live[&entry.sequence];
            if let Some(shared) = sequence.lists[entry.group].get(entry.index) {
                let filled = page_size.min(sequence.length - entry.index * page_size);
                moves[entry.group].push_copy(page as usize, shared as usize, filled);
            }
        }
        moves
    }

    /// Hands the claimed pages to their sequences. No page may have changed owners since
    /// `sequences` made the reservation.
    pub(super) fn redeem(self, sequences: &mut Sequences) {
        for Claim { entry, page } in self.0 {
            sequences.live.entry(entry.sequence).and_modify(|sequence| {
                sequence.lists[entry.group].put(entry.index, page, &mut sequences.pages);
            });
        }
    }
}

impl Sequences {
    /// Checks that each sequence can grow by its number of new tokens, and returns what that needs.
    pub(super) fn demand_of_step(
        &self,
        check: Check,
        new_tokens: impl Iterator<Item = (SequenceId, usize)> + Clone,
    ) -> Result<Demand, CacheError> {
        self.check_distinct(check, "new_tokens", new_tokens.clone().map(|(id, _)| id))?;
        if let Some((id, _)) = new_tokens.clone().find(|(id, _)| self.live[id].branches.is_some()) {
            let found = format_args!("is {id:?}, which holds several branches of a draft tree");
            return Err(check
                .refusal("sequence", found, "`keep_accepted` or `truncate` first")
                .into());
        }
        let writes = new_tokens.map(|(id, new)| self.growth(id, new));
        self.demand(&writes.collect::<Result<Vec<_>, _>>()?)
    }

    /// The pages that a live sequence writes when it grows by `new` tokens.
    fn growth(&self, id: SequenceId, new: usize) -> Result<Write, CacheError> {
        let sequence = &self.live[&id];
        let page_size = self.geometry.page_size;
        let length = sequence.length.saturating_add(new);
        let end = length.div_ceil(page_size);
        // A dense cache has one page for each sequence. Naming the sequence in an error says that
        // it has outgrown its own limit, so that no amount of free pages would help.
        if self.geometry.dense && end > 1 {
            return Err(self.full(end - 1, Some(id)));
        }
        let held = sequence.lists.iter().map(|list| end - list.first());
        let has_window = self.windows.iter().any(|&window| window != usize::MAX);
        let is_too_long = has_window && length > MAX_WINDOWED_LENGTH;
        if held.fold(0, usize::saturating_add) > self.pages.total() || is_too_long {
            return Err(self.full(end - sequence.lists[0].end(), Some(id)));
        }
        Ok((id, if new == 0 { end..end } else { sequence.length / page_size..end }))
    }

    /// Works out which pages the writes copy or append, and checks that enough are free.
    ///
    /// The sequences must be live. No page of a sequence may be listed twice, or have been passed
    /// by a window.
    pub(super) fn demand(&self, writes: &[Write]) -> Result<Demand, CacheError> {
        let mut in_place = Vec::new();
        let mut shared = Vec::new();
        let mut appended = Vec::new();
        for (id, indices) in writes {
            let sequence = &self.live[id];
            for (group, list) in sequence.lists.iter().enumerate() {
                for (index, page) in indices.clone().map_while(|at| Some((at, list.get(at)?))) {
                    let entry = Entry { sequence: *id, group, index };
                    match self.pages.owners(page) {
                        1 => in_place.push(page),
                        _ => shared.push((page, sequence.length, entry)),
                    }
                }
            }
            let end = sequence.lists[0].end();
            if indices.end > end {
                appended.push((*id, end..indices.end));
            }
        }
        // If all owners of a page write it, the longest sequence keeps the page and the others get
        // copies. A step of the longest writes no slot that another owner has filled, so dropping
        // the step leaves them all as they were.
        shared.sort_unstable();
        let mut copied = Vec::new();
        for writers in shared.chunk_by(|a, b| a.0 == b.0) {
            let page = writers[0].0;
            let copies = writers.len().min(self.pages.owners(page) - 1);
            copied.extend(writers[..copies].iter().map(|&(_, _, entry)| entry));
            in_place.extend((copies < writers.len()).then_some(page));
        }

        let new_pages = appended.iter().map(|(_, new)| new.len().saturating_mul(self.groups()));
        let pages = new_pages.fold(copied.len(), usize::saturating_add);
        if pages > self.pages.free() {
            return Err(self.full(pages.div_ceil(self.groups()), None));
        }
        Ok(Demand { in_place, copied, appended, pages })
    }

    /// Chooses the free pages for a demand that was just made. This ends the current versions of
    /// those pages and of the ones that are written in place, so whatever was saved in them is
    /// given up.
    pub(super) fn reserve(&mut self, demand: Demand) -> Result<Reservation, TryReserveError> {
        let mut claims = Vec::new();
        claims.try_reserve_exact(demand.pages)?;
        self.pages.make_room(demand.pages)?;
        claims.extend(demand.copied.into_iter().map(|entry| Claim { entry, page: 0 }));
        for (sequence, indices) in demand.appended {
            let lists = self.live.get_mut(&sequence).into_iter().flat_map(|own| &mut own.lists);
            for (group, list) in lists.enumerate() {
                list.make_room(indices.len())?;
                let entries = indices.clone().map(|index| Entry { sequence, group, index });
                claims.extend(entries.map(|entry| Claim { entry, page: 0 }));
            }
        }
        // The claims' pages have been placeholders so far. They are assigned in the entries' order.
        claims.sort_unstable_by_key(|claim| claim.entry);
        claims.iter_mut().zip(self.pages.upcoming()).for_each(|(claim, page)| claim.page = page);

        let written = claims.iter().map(|claim| claim.page).chain(demand.in_place);
        written.for_each(|page| self.pages.note_write(page));
        Ok(Reservation(claims))
    }
}

#[cfg(test)]
mod tests {
    use super::super::config::Geometry;
    use super::*;

    #[test]
    fn a_window_limits_the_length_even_in_a_larger_cache() {
        let geometry = Geometry { pages: 3 << 30, page_size: 1, dense: false, bytes: 0 };
        for (window, is_limited) in [(8, true), (usize::MAX, false)] {
            let mut sequences = Sequences::new(geometry, vec![window]);
            let id = sequences.add(sequences.empty()).unwrap();
            assert!(sequences.growth(id, 1 << 31).is_ok());
            assert_eq!(sequences.growth(id, (1 << 31) + 1).is_err(), is_limited);
        }
    }
}
