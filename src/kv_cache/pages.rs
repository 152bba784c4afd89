//! The pool of pages: how many owners each has, and in which order the free ones are taken.
//!
//! ```text
//! taken first   [ blank, latest first | never used | saved, least recently used first ]   taken last
//! ```
//!
//! A *saved* page is one whose keys and values somebody may want again, and a *blank* page is a
//! free one that is not saved. Once a saved page has no owner it is free like any other, so it
//! never keeps a step from fitting.

use std::collections::TryReserveError;
use std::iter::successors;

/// A page's number and its count of writes at some time. Comparing that count with the present one
/// shows whether the page has been overwritten since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PageVersion {
    pub(super) page: u32,
    writes: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Page {
    owners: usize,
    /// How many calls have written the page since it was first taken.
    writes: u64,
    is_saved: bool,
    /// The neighbours of a free page in its list.
    previous: Option<u32>,
    next: Option<u32>,
}

/// A doubly linked list of free pages. The links are in the pages' own entries, so any page can
/// leave the list in constant time.
#[derive(Clone, Copy, Debug, Default)]
struct FreeList {
    first: Option<u32>,
    last: Option<u32>,
}

#[derive(Debug)]
pub(super) struct Pages {
    total: usize,
    /// The number of pages that have at least one owner.
    owned: usize,
    /// The state of each page that has ever been taken, by its number. The pages that were never
    /// used have the higher numbers, and need no entry.
    pages: Vec<Page>,
    blank: FreeList,
    saved: FreeList,
    evictions: u64,
}

impl Pages {
    pub(super) fn new(total: usize) -> Self {
        let empty = FreeList::default();
        Self { total, owned: 0, pages: Vec::new(), blank: empty, saved: empty, evictions: 0 }
    }

    pub(super) fn total(&self) -> usize {
        self.total
    }

    pub(super) fn free(&self) -> usize {
        self.total - self.owned
    }

    /// How many saved pages have been overwritten.
    pub(super) fn evictions(&self) -> u64 {
        self.evictions
    }

    pub(super) fn owners(&self, page: u32) -> usize {
        self.pages[page as usize].owners
    }

    /// The free pages, in the order in which they are to be taken.
    pub(super) fn upcoming(&self) -> impl Iterator<Item = u32> {
        let walk = |list: FreeList| successors(list.first, |&page| self.pages[page as usize].next);
        let never_used = self.pages.len() as u32..self.total as u32;
        walk(self.blank).chain(never_used).chain(walk(self.saved))
    }

    /// Makes sure that taking `count` pages allocates nothing.
    pub(super) fn make_room(&mut self, count: usize) -> Result<(), TryReserveError> {
        self.pages.try_reserve(count.min(self.total - self.pages.len()))
    }

    /// Adds an owner to a page, which may be free. Pages that were never used must be taken in
    /// ascending order.
    pub(super) fn take(&mut self, page: u32) {
        if page as usize == self.pages.len() {
            self.pages.push(Page::default());
        } else if self.owners(page) == 0 {
            self.unlink(page);
        }
        self.owned += usize::from(self.owners(page) == 0);
        self.pages[page as usize].owners += 1;
    }

    /// Removes an owner from a page, which becomes free if that was its last.
    pub(super) fn release(&mut self, page: u32) {
        self.pages[page as usize].owners -= 1;
        if self.owners(page) == 0 {
            self.owned -= 1;
            self.link(page);
        }
    }

    pub(super) fn version(&self, page: u32) -> PageVersion {
        PageVersion { page, writes: self.pages[page as usize].writes }
    }

    /// Whether nothing has written the page since `version` was taken.
    pub(super) fn is_current(&self, version: PageVersion) -> bool {
        self.version(version.page) == version
    }

    /// Ends the page's current version, before the page is written. If it was saved, this evicts
    /// it. A page that was never used has no version to end.
    pub(super) fn note_write(&mut self, page: u32) {
        let Some(state) = self.pages.get_mut(page as usize) else { return };
        state.writes += 1;
        if state.is_saved {
            self.evictions += 1;
            self.set_saved(page, false);
        }
    }

    /// Marks a page as saved or not. If it is free, it also becomes the latest page of the list
    /// that it now belongs to.
    pub(super) fn set_saved(&mut self, page: u32, is_saved: bool) {
        let is_free = self.owners(page) == 0;
        if is_free {
            self.unlink(page);
        }
        self.pages[page as usize].is_saved = is_saved;
        if is_free {
            self.link(page);
        }
    }

    fn list_of(&mut self, page: u32) -> &mut FreeList {
        if self.pages[page as usize].is_saved { &mut self.saved } else { &mut self.blank }
    }

    /// Puts a free page into its list: a saved page at the back, to be taken last, and a blank page
    /// at the front, to be taken first.
    fn link(&mut self, page: u32) {
        let (previous, next) = match self.pages[page as usize].is_saved {
            true => (self.saved.last, None),
            false => (None, self.blank.first),
        };
        self.join(page, previous, Some(page));
        self.join(page, Some(page), next);
    }

    fn unlink(&mut self, page: u32) {
        let Page { previous, next, .. } = self.pages[page as usize];
        self.join(page, previous, next);
    }

    /// Makes `previous` and `next` neighbours in the list that `member` belongs to. `None` stands
    /// for an end of that list.
    fn join(&mut self, member: u32, previous: Option<u32>, next: Option<u32>) {
        match previous {
            Some(page) => self.pages[page as usize].next = next,
            None => self.list_of(member).first = next,
        }
        match next {
            Some(page) => self.pages[page as usize].previous = previous,
            None => self.list_of(member).last = previous,
        }
    }
}
