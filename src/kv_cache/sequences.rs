//! The host's bookkeeping: which sequences exist, how long they are, and which pages each has.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::Result;

use super::CacheError;
use super::branches::Branches;
use super::config::Geometry;
use super::page_list::{PageList, first_visible_page};
use super::pages::Pages;
use crate::error::Check;
use crate::layout::Place;

/// A handle to a sequence. No two are ever equal, even across caches, so the handle of a removed
/// sequence is refused and never reaches another's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

/// One sequence's length and pages, and what is known about the tokens in them.
#[derive(Clone, Debug, Default)]
pub(super) struct Sequence {
    pub(super) length: usize,
    /// How many of the first tokens are sure to stay. Those after them are drafts that may yet be
    /// rejected.
    sure: usize,
    /// One list of pages for each group of layers. Every list ends with the page of the last token.
    pub(super) lists: Vec<PageList>,
    /// The committed draft tree, for as long as the sequence holds more than one of its branches.
    pub(super) branches: Option<Branches>,
    /// From this slot on, the keys may differ from those that a prefill of the same tokens gives.
    inexact_from: Option<usize>,
    /// How often the number of reusable pages has fallen.
    pub(super) revision: u64,
}

impl Sequence {
    /// A sequence of `length` tokens without drafts.
    pub(super) fn new(length: usize, lists: Vec<PageList>) -> Self {
        Self { length, sure: length, lists, ..Self::default() }
    }

    /// The number of whole pages that another sequence with the same tokens could start on.
    pub(super) fn reusable_pages(&self, page_size: usize) -> usize {
        self.sure.min(self.inexact_from.unwrap_or(usize::MAX)) / page_size
    }

    /// Lowers `inexact_from` to `slot`, if there is one and it comes earlier.
    fn note_inexact(&mut self, slot: Option<usize>) {
        self.inexact_from = self.inexact_from.into_iter().chain(slot).min();
    }
}

/// What a step or a compaction does to a sequence, beside giving it pages.
#[derive(Debug)]
pub(super) struct Change {
    /// The sequence's new length.
    pub(super) length: usize,
    /// The new sure length, or `None` if the change makes no further token sure to stay.
    pub(super) sure: Option<usize>,
    /// The branches that the sequence holds afterwards.
    pub(super) branches: Option<Branches>,
    /// The first slot into which a compaction moves the keys of another slot.
    pub(super) first_moved: Option<usize>,
}

/// All live sequences of a cache, and the pool that their pages come from.
#[derive(Debug)]
pub(super) struct Sequences {
    pub(super) geometry: Geometry,
    /// The window of each group of layers.
    pub(super) windows: Vec<usize>,
    pub(super) live: HashMap<SequenceId, Sequence>,
    pub(super) pages: Pages,
}

impl Sequences {
    pub(super) fn new(geometry: Geometry, windows: Vec<usize>) -> Self {
        let pages = Pages::new(geometry.pages * windows.len());
        Self { geometry, windows, live: HashMap::new(), pages }
    }

    pub(super) fn groups(&self) -> usize {
        self.windows.len()
    }

    /// The number of free pages as users count them. To a user, a page holds its tokens in every
    /// layer, so it takes one page of the pool for each group.
    pub(super) fn free_pages(&self) -> usize {
        self.pages.free() / self.groups()
    }

    pub(super) fn empty(&self) -> Sequence {
        Sequence::new(0, vec![PageList::default(); self.groups()])
    }

    /// Adds `sequence`, whose pages hold its tokens already, and makes it an owner of those pages.
    pub(super) fn add(
        &mut self,
        sequence: Sequence,
    ) -> std::result::Result<SequenceId, CacheError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        // With this limit, a page is free whenever a dense sequence needs one.
        if self.geometry.dense && self.live.len() == self.geometry.pages {
            return Err(self.full(1, None));
        }
        sequence.lists.iter().flat_map(PageList::held).for_each(|&page| self.pages.take(page));
        let id = SequenceId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        self.live.insert(id, sequence);
        Ok(id)
    }

    pub(super) fn remove(&mut self, id: SequenceId) {
        self.truncate(id, 0);
        self.live.remove(&id);
    }

    pub(super) fn get(&self, check: Check, id: SequenceId) -> Result<&Sequence> {
        self.live.get(&id).ok_or_else(|| {
            let expected = "a sequence of this cache that has not been removed";
            check.refusal("sequence", format_args!("is {id:?}"), expected)
        })
    }

    /// The page, and the slot within it, at which a live sequence keeps the token of `slot`. The
    /// group must still hold that page.
    pub(super) fn place(&self, id: SequenceId, group: usize, slot: usize) -> Place {
        let list = &self.live[&id].lists[group];
        let page_size = self.geometry.page_size;
        Place {
            page: list.held()[slot / page_size - list.first()] as usize,
            slot: slot % page_size,
        }
    }

    /// The shortest length, apart from 0, to which a sequence can be cut back without its next
    /// token's window reaching a page that has been freed.
    pub(super) fn shortest_length(&self, sequence: &Sequence) -> usize {
        let lists = sequence.lists.iter().zip(&self.windows).filter(|(list, _)| list.first() > 0);
        let lengths =
            lists.map(|(list, window)| list.first() * self.geometry.page_size + window - 1);
        lengths.fold(0, usize::max)
    }

    /// Cuts a sequence back to `length`. `id` must be live, and `length` must be 0 or lie between
    /// the [shortest length](Self::shortest_length) and the present one.
    pub(super) fn truncate(&mut self, id: SequenceId, length: usize) {
        let branches = self.live.get_mut(&id).and_then(|sequence| sequence.branches.take());
        let branches = branches.and_then(|branches| branches.truncated(length));
        self.apply(id, Change { length, sure: None, branches, first_moved: None });
    }

    /// Ends a step of a live sequence, which has been given its pages.
    pub(super) fn advance(&mut self, id: SequenceId, change: Change) {
        let Some(sequence) = self.live.get_mut(&id) else { return };
        if change.length > sequence.length {
            sequence.lists.iter_mut().for_each(PageList::forget_passed);
        }
        self.apply(id, change);
    }

    /// Changes a live sequence, and gives back the pages that it no longer needs at either end.
    pub(super) fn apply(&mut self, id: SequenceId, change: Change) {
        let Some(sequence) = self.live.get_mut(&id) else { return };
        let page_size = self.geometry.page_size;
        let was_reusable = sequence.reusable_pages(page_size);
        sequence.length = change.length;
        sequence.sure = change.sure.unwrap_or(sequence.sure).min(change.length);
        sequence.note_inexact(change.first_moved);
        sequence.note_inexact(change.branches.as_ref().map(Branches::start));
        sequence.inexact_from.take_if(|&mut slot| slot >= change.length);
        sequence.branches = change.branches;
        sequence.revision += u64::from(sequence.reusable_pages(page_size) < was_reusable);

        // The last pages are released first. That way, blank pages are taken again in their
        // original order, and a saved page is evicted before the pages that lead up to it.
        let first_held = sequence.lists.iter().map(PageList::first).fold(usize::MAX, usize::min);
        let first_dropped = change.length.div_ceil(page_size).max(first_held);
        for end in (first_dropped..sequence.lists[0].end()).rev() {
            sequence.lists.iter_mut().for_each(|list| list.truncate(end, &mut self.pages));
        }
        for (list, &window) in sequence.lists.iter_mut().zip(&self.windows) {
            match change.length {
                0 => *list = PageList::default(),
                _ => {
                    list.pass(first_visible_page(sequence.sure, window, page_size), &mut self.pages)
                }
            }
        }
    }

    /// Checks that every sequence is live, and that none comes twice.
    pub(super) fn check_distinct(
        &self,
        check: Check,
        argument: &str,
        ids: impl Iterator<Item = SequenceId>,
    ) -> Result<()> {
        let mut ids: Vec<_> = ids.collect();
        ids.iter().try_for_each(|&id| self.get(check, id).map(drop))?;
        ids.sort_unstable();
        match ids.windows(2).find(|pair| pair[0] == pair[1]) {
            Some([id, _]) => Err(check.refusal(
                argument,
                format_args!("holds {id:?} twice"),
                "distinct sequences",
            )),
            _ => Ok(()),
        }
    }

    /// The error for a call that finds no room. `needed_pages` is counted as in
    /// [`Self::free_pages`].
    pub(super) fn full(&self, needed_pages: usize, sequence: Option<SequenceId>) -> CacheError {
        let Geometry { page_size, dense, .. } = self.geometry;
        let free_pages = if dense { 0 } else { self.free_pages() };
        CacheError::Full { needed_pages, free_pages, page_size, sequence }
    }
}
