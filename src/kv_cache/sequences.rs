//! The host's bookkeeping: which sequences exist, how long they are, and which pages each has.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::Result;

use super::CacheError;
use super::config::Geometry;
use super::pages::Pages;
use crate::error::Check;
use crate::layout::Place;

/// A handle to a sequence. No two are ever equal, even across caches, so the handle of a removed
/// sequence is refused and never reaches another's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

#[derive(Clone, Debug, Default)]
pub(super) struct Sequence {
    pub(super) length: usize,
    /// As few as hold its tokens.
    pub(super) pages: Vec<u32>,
    /// The first slot of a committed tree that does not follow the slot before it.
    pub(super) branch: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Sequences {
    pub(super) geometry: Geometry,
    pub(super) live: HashMap<SequenceId, Sequence>,
    pub(super) pages: Pages,
}

impl Sequences {
    pub(super) fn new(geometry: Geometry) -> Self {
        Self { geometry, live: HashMap::new(), pages: Pages::new(geometry.pages) }
    }

    /// Adds `sequence`, which is empty or a clone of a live one.
    pub(super) fn add(
        &mut self,
        sequence: Sequence,
    ) -> std::result::Result<SequenceId, CacheError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        // With this limit, a page is free whenever a dense sequence needs one.
        if self.geometry.dense && self.live.len() == self.geometry.pages {
            return Err(self.full(1, None));
        }
        sequence.pages.iter().for_each(|&page| self.pages.share(page));
        let id = SequenceId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        self.live.insert(id, sequence);
        Ok(id)
    }

    pub(super) fn remove(&mut self, id: SequenceId) {
        self.set_length(id, 0);
        self.live.remove(&id);
    }

    pub(super) fn get(&self, check: Check, id: SequenceId) -> Result<&Sequence> {
        self.live.get(&id).ok_or_else(|| {
            let expected = "a sequence of this cache that has not been removed";
            check.refusal("sequence", format_args!("is {id:?}"), expected)
        })
    }

    /// Where a live sequence keeps one of its tokens.
    pub(super) fn place(&self, id: SequenceId, index: usize) -> Place {
        Place::in_pages(&self.live[&id].pages, self.geometry.page_size, index)
    }

    /// `id` is live, and its pages hold `length` tokens. It gives back those that it does not need.
    pub(super) fn set_length(&mut self, id: SequenceId, length: usize) {
        self.live.entry(id).and_modify(|sequence| {
            sequence.length = length;
            sequence.branch.take_if(|&mut branch| branch >= length);
            // Last first, so that they are taken again in their order.
            let spare = sequence.pages.drain(length.div_ceil(self.geometry.page_size)..).rev();
            spare.for_each(|page| self.pages.release(page));
        });
    }

    pub(super) fn set_branch(&mut self, id: SequenceId, branch: Option<usize>) {
        self.live.entry(id).and_modify(|sequence| sequence.branch = branch);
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

    pub(super) fn full(&self, needed_pages: usize, sequence: Option<SequenceId>) -> CacheError {
        let Geometry { page_size, dense, .. } = self.geometry;
        let free_pages = if dense { 0 } else { self.pages.free() };
        CacheError::Full { needed_pages, free_pages, page_size, sequence }
    }
}
