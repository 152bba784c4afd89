//! Saving a sequence's pages, and starting another sequence on them.

use candle_core::{Result, TensorId};

use super::page_list::{PageList, first_visible_page};
use super::pages::PageVersion;
use super::sequences::Sequence;
use super::{CacheError, KvCache, SequenceId};
use crate::error::Check;

/// The keys and values of one page of tokens, for as long as the cache has not needed their memory.
///
/// This holds no memory of the cache: a saved page that no sequence uses counts as free. The cache takes such
/// pages last, the least recently used first. The default holds nothing, and [`KvCache::save_page`] fills it.
/// [`PrefixCache`](super::PrefixCache) keeps these by their tokens.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape, SavedPage};
///
/// let capacity = Capacity::tokens(16).page_size(4);
/// let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, capacity);
/// let mut cache = KvCache::new(&config, &Device::Cpu)?;
/// let first = cache.add_sequence()?;
/// let rows = Tensor::ones((6, 1, 1), DType::F32, &Device::Cpu)?;
/// let mut step = cache.begin_step(&[(first, 6)])?;
/// step.append(0, &rows, &rows)?;
/// step.commit()?;
///
/// assert_eq!(cache.reusable(first)?.pages, 1);
/// let mut saved = SavedPage::default();
/// cache.save_page(first, 0, &mut saved)?;
/// cache.remove(first)?;
/// assert!(cache.holds(&saved) && cache.free_tokens() == 16);
/// let second = cache.add_sequence_on([&saved])?;
/// assert_eq!(cache.length(second)?, 4);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct SavedPage {
    /// The ID of the cache, and the page's index in its sequence. This is `None` until a page is
    /// saved.
    origin: Option<(TensorId, usize)>,
    /// The saved page of each group of layers. With windows, the groups' pages are freed and
    /// overwritten at different times.
    parts: Box<[Option<PageVersion>]>,
}

/// Which pages of a sequence [`KvCache::save_page`] can save.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reusable {
    /// How many of the sequence's first pages can be saved. They are full, hold no draft that may
    /// yet be rejected, and come before the sequence's first branching tree and any token that a
    /// compaction has moved.
    pub pages: usize,
    /// This changes whenever `pages` falls. While it stays the same, so do the tokens in those pages.
    pub revision: u64,
}

/// The calls that [`PrefixCache`](super::PrefixCache) is built on. [`SavedPage`] has an example.
impl KvCache {
    /// Which of a sequence's pages can be saved.
    ///
    /// # Errors
    /// If the sequence is not in this cache.
    pub fn reusable(&self, sequence: SequenceId) -> Result<Reusable> {
        let sequence = self.sequences.get(Check("KvCache::reusable"), sequence)?;
        Ok(Reusable {
            pages: sequence.reusable_pages(self.page_size()),
            revision: sequence.revision,
        })
    }

    /// Makes `saved` refer to the sequence's page of this index.
    ///
    /// `saved` may already stand for the same tokens, as another sequence computed them. It then keeps that
    /// copy while a sequence uses it, and otherwise gives it up for this one. A page that a window has passed
    /// can be saved until the next step begins.
    ///
    /// # Errors
    /// If the sequence is not in this cache, the page is not [reusable](KvCache::reusable), or `saved` was
    /// made for another cache or index.
    pub fn save_page(
        &mut self,
        sequence: SequenceId,
        index: usize,
        saved: &mut SavedPage,
    ) -> Result<()> {
        const CHECK: Check = Check("KvCache::save_page");
        let reusable = self.sequences.get(CHECK, sequence)?.reusable_pages(self.page_size());
        let expected = format_args!("less than the sequence's {reusable} reusable pages");
        CHECK.value(index < reusable, "index", index, expected)?;
        self.check_origin(CHECK, "saved", saved, index)?;
        if saved.origin.replace((self.storage.id(), index)).is_none() {
            saved.parts = vec![None; self.sequences.groups()].into();
        }

        let pages = &mut self.sequences.pages;
        for (part, list) in saved.parts.iter_mut().zip(&self.sequences.live[&sequence].lists) {
            let Some(own) = list.version(index, pages) else { continue };
            match part.filter(|&earlier| pages.is_current(earlier)) {
                Some(earlier) if pages.owners(earlier.page) > 0 => continue,
                Some(earlier) => pages.set_saved(earlier.page, false),
                None => {}
            }
            pages.set_saved(own.page, true);
            *part = Some(own);
        }
        Ok(())
    }

    /// Whether this cache still has a saved page's keys and values, in any layer.
    pub fn holds(&self, saved: &SavedPage) -> bool {
        saved.origin.is_some_and(|(cache, _)| cache == self.storage.id())
            && (0..saved.parts.len()).any(|group| self.intact_page(saved, group).is_some())
    }

    /// Adds a sequence that starts with as many of these pages as can be used, which [`KvCache::length`] tells.
    ///
    /// `pages` are one sequence's pages in order, starting with its first. They are shared as with
    /// [`KvCache::fork`]. A layer without a window needs all pages up to the new sequence's end,
    /// and a windowed layer only those that it will see.
    ///
    /// # Errors
    /// If a page was saved from another cache or index, and as [`KvCache::add_sequence`].
    pub fn add_sequence_on<'a>(
        &mut self,
        pages: impl IntoIterator<Item = &'a SavedPage>,
    ) -> std::result::Result<SequenceId, CacheError> {
        const CHECK: Check = Check("KvCache::add_sequence_on");
        let saved: Vec<_> = pages.into_iter().collect();
        let windows = &self.sequences.windows;
        let page_size = self.page_size();
        let first_needed = |group: usize, end: usize| {
            first_visible_page(end * page_size, windows[group], page_size)
        };

        // For each group, the index from which all pages visited so far are intact.
        let mut intact_from = vec![0; windows.len()];
        let mut usable = 0;
        for (index, page) in saved.iter().enumerate() {
            self.check_origin(CHECK, format_args!("pages[{index}]"), page, index)?;
            for (group, start) in intact_from.iter_mut().enumerate() {
                if self.intact_page(page, group).is_none() {
                    *start = index + 1;
                }
            }
            let end = index + 1;
            let is_whole = |group| intact_from[group] <= first_needed(group, end);
            if page.origin.is_some() && (0..windows.len()).all(is_whole) {
                usable = end;
            }
        }

        let lists = (0..windows.len()).map(|group| {
            let first = first_needed(group, usable);
            let pages =
                saved[first..usable].iter().filter_map(|page| self.intact_page(page, group));
            PageList::new(first, pages)
        });
        let sequence = Sequence::new(usable * page_size, lists.collect());
        self.sequences.add(sequence)
    }

    /// How many saved pages the cache has overwritten. Where layers differ in their windows, a page is given up
    /// in several parts, and each counts.
    pub fn evictions(&self) -> u64 {
        self.sequences.pages.evictions()
    }

    /// The number of the group's saved page, unless it has been overwritten. `saved` must be empty
    /// or come from this cache.
    fn intact_page(&self, saved: &SavedPage, group: usize) -> Option<u32> {
        let version = (*saved.parts.get(group)?)?;
        self.sequences.pages.is_current(version).then_some(version.page)
    }

    /// Checks that `saved` is empty, or was saved from this cache at this index.
    fn check_origin(
        &self,
        check: Check,
        argument: impl std::fmt::Display,
        saved: &SavedPage,
        index: usize,
    ) -> Result<()> {
        match saved.origin {
            Some((cache, _)) if cache != self.storage.id() => {
                Err(check.refusal(argument, "is of another cache", "a page of this one"))
            }
            Some((_, found)) if found != index => Err(check.refusal(
                argument,
                format_args!("was saved as page {found}"),
                format_args!("page {index}"),
            )),
            _ => Ok(()),
        }
    }
}
