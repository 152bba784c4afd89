//! Finds pages for a write, without yet changing who owns them.
//!
//! A step keeps the cache borrowed, so nothing else can take those pages before it is committed, and
//! one that is dropped has nothing to undo.

use std::ops::Range;

use super::sequences::Sequences;
use super::{CacheError, SequenceId};
use crate::error::Check;
use crate::ops::keep_accepted::Moves;

/// A sequence is about to write these of its pages, by their index in it. Any that it lacks come last.
pub(super) type Write = (SequenceId, Range<usize>);

/// A free page that will stand at `index` of a sequence, in place of a shared one or at its end.
#[derive(Clone, Copy, Debug)]
struct Claim {
    sequence: SequenceId,
    index: usize,
    page: u32,
}

/// Sorted by sequence and index.
#[derive(Debug)]
pub(super) struct Reservation(Vec<Claim>);

impl Reservation {
    /// Appends the pages that a sequence will have.
    pub(super) fn list_pages(&self, sequences: &Sequences, id: SequenceId, list: &mut Vec<u32>) {
        let start = list.len();
        list.extend(&sequences.live[&id].pages);
        let claims = &self.0[self.0.partition_point(|claim| claim.sequence < id)..];
        for claim in claims.iter().take_while(|claim| claim.sequence == id) {
            put(list, start + claim.index, claim.page);
        }
    }

    /// What fills the claimed pages that replace shared ones.
    pub(super) fn copies(&self, sequences: &Sequences) -> Moves {
        let (mut moves, page_size) = (Moves::default(), sequences.geometry.page_size);
        for claim in &self.0 {
            let sequence = &sequences.live[&claim.sequence];
            if let Some(&shared) = sequence.pages.get(claim.index) {
                let filled = page_size.min(sequence.length - claim.index * page_size);
                moves.push_copy(claim.page as usize, shared as usize, filled);
            }
        }
        moves
    }

    /// Hands the pages over. `sequences` has not changed since it made the reservation.
    pub(super) fn redeem(self, sequences: &mut Sequences) {
        sequences.pages.take(self.0.len());
        for Claim { sequence, index, page } in self.0 {
            sequences.live.entry(sequence).and_modify(|sequence| {
                if let Some(shared) = put(&mut sequence.pages, index, page) {
                    sequences.pages.release(shared);
                }
            });
        }
    }
}

/// Replaces the page at `index`, or appends there.
fn put(pages: &mut Vec<u32>, index: usize, page: u32) -> Option<u32> {
    if index == pages.len() {
        pages.push(page);
        return None;
    }
    Some(std::mem::replace(&mut pages[index], page))
}

impl Sequences {
    /// Checks that each sequence can grow by that many tokens, and finds the pages.
    pub(super) fn reserve_step(
        &self,
        check: Check,
        new_tokens: impl Iterator<Item = (SequenceId, usize)> + Clone,
    ) -> Result<Reservation, CacheError> {
        self.check_distinct(check, "new_tokens", new_tokens.clone().map(|(id, _)| id))?;
        if let Some((id, _)) = new_tokens.clone().find(|(id, _)| self.live[id].branch.is_some()) {
            let found = format_args!("is {id:?}, which holds several branches of a draft tree");
            return Err(check
                .refusal("sequence", found, "`keep_accepted` or `truncate` first")
                .into());
        }
        let writes = new_tokens.map(|(id, new)| self.growth(id, new));
        self.reserve(&writes.collect::<Result<Vec<_>, _>>()?)
    }

    /// The pages that a live sequence writes when it grows by `new` tokens.
    fn growth(&self, id: SequenceId, new: usize) -> Result<Write, CacheError> {
        let (sequence, page_size) = (&self.live[&id], self.geometry.page_size);
        let end = sequence.length.saturating_add(new).div_ceil(page_size);
        if end > if self.geometry.dense { 1 } else { self.geometry.pages } {
            let held = if self.geometry.dense { 1 } else { sequence.pages.len() };
            return Err(self.full(end - held, Some(id)));
        }
        Ok((id, if new == 0 { end..end } else { sequence.length / page_size..end }))
    }

    /// The sequences are live, and no page of one is listed twice.
    pub(super) fn reserve(&self, writes: &[Write]) -> Result<Reservation, CacheError> {
        let (mut shared, mut appended) = (Vec::new(), Vec::new());
        for (id, indices) in writes {
            let sequence = &self.live[id];
            let held =
                indices.clone().map_while(|index| Some((index, *sequence.pages.get(index)?)));
            let held = held.filter(|&(_, page)| self.pages.owners(page) > 1);
            shared.extend(held.map(|(index, page)| (page, sequence.length, *id, index)));
            if indices.end > sequence.pages.len() {
                appended.push((*id, sequence.pages.len()..indices.end));
            }
        }
        // If all its owners write a page, the longest keeps it. A step of that one touches no slot
        // that another holds, so dropping the step leaves them all as they were.
        shared.sort_unstable();
        let copied = shared
            .chunk_by(|a, b| a.0 == b.0)
            .flat_map(|writers| &writers[..writers.len().min(self.pages.owners(writers[0].0) - 1)]);
        let mut wanted: Vec<_> = copied.map(|&(_, _, id, index)| (id, index)).collect();

        let needed =
            appended.iter().fold(wanted.len(), |sum, (_, new)| sum.saturating_add(new.len()));
        if needed > self.pages.free() {
            return Err(self.full(needed, None));
        }
        wanted.extend(appended.into_iter().flat_map(|(id, new)| new.map(move |index| (id, index))));
        wanted.sort_unstable();
        let claims = wanted.into_iter().zip(self.pages.upcoming());
        Ok(Reservation(
            claims.map(|((sequence, index), page)| Claim { sequence, index, page }).collect(),
        ))
    }
}
