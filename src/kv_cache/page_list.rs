//! The pages that one sequence holds for one group of layers.

use std::collections::{TryReserveError, VecDeque};

use super::pages::{PageVersion, Pages};

/// The index of the first page that a token at `position` can see through `window`.
pub(super) fn first_visible_page(position: usize, window: usize, page_size: usize) -> usize {
    (position + 1).saturating_sub(window) / page_size
}

/// One sequence's pages in one group of layers. A page's *index* counts from the start of the
/// sequence, whether or not the earlier pages are still held.
///
/// ```text
/// index   0                        first              end
///         [ gone | passed, now free | held ...... held ]
/// ```
#[derive(Clone, Debug, Default)]
pub(super) struct PageList {
    /// The index of the first page that is still held.
    first: usize,
    /// The page numbers from index `first` on.
    held: VecDeque<u32>,
    /// The pages that the window has passed since the sequence last grew, up to index `first`. The
    /// sequence no longer owns them, but they can be saved until they are overwritten.
    passed: Vec<PageVersion>,
}

impl PageList {
    /// A list that starts at index `first`. The caller still has to count it among the pages'
    /// owners.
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

    /// The version of the page at `index`, if that page is held, or if the window has just passed
    /// it and nothing has overwritten it.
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

    /// Becomes an owner of `page`, and puts it at `index`. It replaces and releases the page that
    /// is there, or is appended if `index` is the list's end.
    pub(super) fn put(&mut self, index: usize, page: u32, pages: &mut Pages) {
        pages.take(page);
        match self.held.get_mut(index - self.first) {
            Some(held) => pages.release(std::mem::replace(held, page)),
            None => self.held.push_back(page),
        }
    }

    /// Releases the pages from index `end` on, starting with the last.
    pub(super) fn truncate(&mut self, end: usize, pages: &mut Pages) {
        let kept = end.saturating_sub(self.first).min(self.held.len());
        self.held.drain(kept..).rev().for_each(|page| pages.release(page));
    }

    /// Moves the window on: releases the pages before index `first`, and remembers them as passed.
    /// `first` must be at most the list's end.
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
