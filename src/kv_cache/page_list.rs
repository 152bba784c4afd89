//! The pages that one sequence holds for one group of layers.

use std::collections::{TryReserveError, VecDeque};

use super::pages::{PageVersion, Pages};

/// The index of the first page that a token at `position` can see through `window`.
pub(super) fn first_visible_page(position: usize, window: usize, page_size: usize) -> usize {
    (position + 1).saturating_sub(window) / page_size
}

/// A page's *index* counts from the start of the sequence, whether or not the earlier pages are still held.
///
/// ```text
/// index   0                        first              end
///         [ gone | passed, now free | held ...... held ]
/// ```
#[derive(Clone, Debug, Default)]
pub(super) struct PageList {
    first: usize,
    held: VecDeque<u32>,
    /// The pages that the window has passed since the sequence's last step. They can still be saved.
    passed: Vec<PageVersion>,
}

impl PageList {
    /// A list that starts at index `first`. It is not yet counted among the pages' owners.
    pub(super) fn new(first: usize, pages: impl Iterator<Item = u32>) -> Self {
        Self { first, held: pages.collect(), passed: Vec::new() }
    }

    pub(super) fn first(&self) -> usize {
        self.first
    }

    pub(super) fn end(&self) -> usize {
        self.first + self.held.len()
    }

    pub(super) fn held(&self) -> &VecDeque<u32> {
        &self.held
    }

    pub(super) fn get(&self, index: usize) -> Option<u32> {
        self.held.get(index.checked_sub(self.first)?).copied()
    }

    /// The page at `index`, if it is held, or has just been passed and is still intact.
    pub(super) fn version(&self, index: usize, pages: &Pages) -> Option<PageVersion> {
        if index >= self.first {
            return self.get(index).map(|page| pages.version(page));
        }
        let version = self.passed[self.passed.len().checked_sub(self.first - index)?];
        pages.is_current(version).then_some(version)
    }

    /// Makes sure that appending `count` pages allocates nothing.
    pub(super) fn make_room(&mut self, count: usize) -> Result<(), TryReserveError> {
        self.held.try_reserve(count)
    }

    /// Takes `page` in place of the one at `index`, or appends it there.
    pub(super) fn put(&mut self, index: usize, page: u32, pages: &mut Pages) {
        pages.take(page);
        match self.held.get_mut(index - self.first) {
            Some(held) => pages.release(std::mem::replace(held, page)),
            None => self.held.push_back(page),
        }
    }

    /// Gives back the pages from index `end` on, the last first.
    pub(super) fn truncate(&mut self, end: usize, pages: &mut Pages) {
        let kept = end.saturating_sub(self.first).min(self.held.len());
        self.held.drain(kept..).rev().for_each(|page| pages.release(page));
    }

    /// Gives back the pages before index `first`, which is at most the list's end.
    pub(super) fn pass(&mut self, first: usize, pages: &mut Pages) {
        for page in self.held.drain(..first.saturating_sub(self.first)) {
            self.passed.push(pages.version(page));
            pages.release(page);
        }
        self.first = self.first.max(first);
    }

    pub(super) fn forget_passed(&mut self) {
        self.passed.clear();
    }
}
