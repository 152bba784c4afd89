//! The host's bookkeeping: which sequences exist, how long they are, and which page each has.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::Result;

use super::{CacheError, Capacity};
use crate::error::Check;
use crate::layout::Place;

/// A handle to a sequence. No two are ever equal, even across caches, so the handle of a removed
/// sequence is refused and never reaches another's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

#[derive(Debug)]
pub(super) struct Sequence {
    pub(super) length: usize,
    pub(super) page: usize,
}

impl Sequence {
    pub(super) fn place(&self, position: usize) -> Place {
        Place { page: self.page, slot: position }
    }
}

#[derive(Debug)]
pub(super) struct Sequences {
    capacity: Capacity,
    live: HashMap<SequenceId, Sequence>,
    /// Pages that were used and given back. With the live ones, they are all pages below some number.
    returned_pages: Vec<usize>,
}

impl Sequences {
    pub(super) fn new(capacity: Capacity) -> Self {
        Self { capacity, live: HashMap::new(), returned_pages: Vec::new() }
    }

    pub(super) fn add(&mut self) -> std::result::Result<SequenceId, CacheError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        if self.live.len() == self.capacity.pages {
            return Err(self.full(1, None));
        }
        let page = self.returned_pages.pop().unwrap_or(self.live.len());
        let id = SequenceId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        self.live.insert(id, Sequence { length: 0, page });
        Ok(id)
    }

    pub(super) fn remove(&mut self, check: Check, id: SequenceId) -> Result<()> {
        self.returned_pages.push(self.get(check, id)?.page);
        self.live.remove(&id);
        Ok(())
    }

    pub(super) fn get(&self, check: Check, id: SequenceId) -> Result<&Sequence> {
        self.live.get(&id).ok_or_else(|| {
            let expected = "a sequence of this cache that has not been removed";
            check.refusal("sequence", format_args!("is {id:?}"), expected)
        })
    }

    /// `id` is live, and has room for `length` tokens.
    pub(super) fn set_length(&mut self, id: SequenceId, length: usize) {
        self.live.entry(id).and_modify(|sequence| sequence.length = length);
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

    /// Checks that a sequence of `length` tokens can take `new` more.
    pub(super) fn check_room(
        &self,
        id: SequenceId,
        length: usize,
        new: usize,
    ) -> std::result::Result<(), CacheError> {
        let page_size = self.capacity.page_size;
        match new.saturating_sub(page_size - length) {
            0 => Ok(()),
            excess => Err(self.full(excess.div_ceil(page_size), Some(id))),
        }
    }

    fn full(&self, needed_pages: usize, sequence: Option<SequenceId>) -> CacheError {
        CacheError::Full {
            needed_pages,
            free_pages: 0,
            page_size: self.capacity.page_size,
            sequence,
        }
    }
}
