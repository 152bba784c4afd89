//! A step's one upload, which serves every layer.
//!
//! ```text
//! [ tokens | positions | token IDs | last tokens | attention's lists of work |
//!   for each list of pages: the tokens' places, and where the list starts | the lists of pages ]
//! ```
//!
//! In a decode step, all parts but the last have sizes that follow from the number of sequences. So do all
//! offsets, grids and launch parameters then, and kernels read the rest from the table. That lets one
//! recording of the launches serve every such step.

use candle_core::{Device, Error, Result, Tensor};

use super::attention::Work;
use super::packing::{Packing, PagesOfLayers};
use crate::backend::gpu::Target;
use crate::backend::gpu::interface::{CachePlace, Shared};

/// The words of a table, as it is written.
#[derive(Debug, Default)]
pub(crate) struct Words(Vec<u32>);

impl Words {
    /// Appends a part, and returns its offset. Parts start at multiples of 16 bytes.
    ///
    /// An offset is good only if the finished table has fewer than 2³² words.
    pub(super) fn push(&mut self, part: impl IntoIterator<Item = u32>) -> u32 {
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        let start = self.0.len();
        self.0.extend(part);
        start as u32
    }

    pub(super) fn push_structs<T: Shared>(&mut self, items: impl IntoIterator<Item = T>) -> u32 {
        let start = self.push([]);
        for item in items {
            self.0.extend(item.words().flat_map(|word| [word as u32, (word >> 32) as u32]));
        }
        start
    }
}

/// Where the table describes one list of pages, which some of the layers use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PageList {
    /// The place to which each token's keys and values go.
    pub(crate) places_at: u32,
    /// This word says where the list starts. Only the first list could do without it.
    pub(crate) start_at: u32,
}

/// Where a table's parts are, in words. It starts with the tokens.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TableLayout {
    pub(crate) positions_at: u32,
    /// These are zeros, unless a graph is to read them.
    pub(crate) ids_at: u32,
    pub(crate) last_tokens_at: u32,
    pub(crate) work: Work,
    page_lists: Vec<PageList>,
}

impl TableLayout {
    /// Lays a step out, and gives the table's words.
    pub(crate) fn new(
        packing: &Packing,
        page_lists: &[PagesOfLayers<'_>],
        target: &Target,
    ) -> Result<(Self, Vec<u32>)> {
        let mut words = Words::default();
        words.push_structs(packing.step_tokens());
        let positions_at = words.push(packing.positions.iter().copied());
        let ids_at = words.push(std::iter::repeat_n(0, packing.tokens()));
        let last_tokens_at = words.push(packing.last_tokens());
        let work = Work::push(&mut words, packing, target);
        let mut lists = Vec::new();
        for list in page_lists {
            let places_at = words.push_structs(list.places.iter().map(|&at| CachePlace::from(at)));
            lists.push(PageList { places_at, start_at: words.push([0]) });
        }
        for (list, pages) in lists.iter().zip(page_lists) {
            let start = words.push(pages.pages.iter().copied());
            words.0[list.start_at as usize] = start;
        }
        if u32::try_from(words.0.len().max(work.partial_room())).is_err() {
            return Err(Error::msg(
                "KvCache: a step lists more pages or pieces of work than fit 32 bits",
            ));
        }
        Ok((Self { positions_at, ids_at, last_tokens_at, work, page_lists: lists }, words.0))
    }

    /// The one list that all layers use today.
    pub(crate) fn page_list(&self) -> PageList {
        self.page_lists[0]
    }
}

/// No user can reach this, so kernels may trust it.
#[derive(Debug)]
pub(crate) struct StepTable {
    pub(crate) target: Target,
    pub(crate) layout: TableLayout,
    /// U32, from the start of its storage.
    pub(crate) words: Tensor,
}

impl StepTable {
    /// The step has at least one token.
    pub(crate) fn upload(packing: &Packing, target: Target, device: &Device) -> Result<Self> {
        let (layout, words) = TableLayout::new(packing, &[packing.pages_of_layers()], &target)?;
        let len = words.len();
        Ok(Self { target, layout, words: Tensor::from_vec(words, len, device)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(packing: &Packing, lists: usize, target: &Target) -> TableLayout {
        let lists = vec![packing.pages_of_layers(); lists];
        let (mut layout, _) = TableLayout::new(packing, &lists, target).unwrap();
        layout.work.make_room_for_replays();
        layout
    }

    #[test]
    fn a_decode_steps_layout_follows_from_its_number_of_sequences() {
        let short = Packing::of_sequences(&[(0, 1), (5, 1), (40, 1)]);
        let long = Packing::of_sequences(&[(100_000, 1), (511, 1), (8192, 1)]);
        let fewer = Packing::of_sequences(&[(0, 1), (5, 1)]);
        for (target, _) in Target::ALL {
            for lists in [1, 3] {
                assert_eq!(layout(&short, lists, &target), layout(&long, lists, &target));
                assert_ne!(layout(&short, lists, &target), layout(&fewer, lists, &target));
            }
        }
    }

    #[test]
    fn each_list_of_pages_is_found_through_its_word() {
        let packing = Packing::of_sequences(&[(70, 1), (5, 40)]);
        let other_pages = [9, 8, 7, 6, 5];
        let own = packing.pages_of_layers();
        let lists = [own, PagesOfLayers { pages: &other_pages, ..own }];
        let (layout, words) = TableLayout::new(&packing, &lists, &Target::SM_90).unwrap();
        for (list, expected) in layout.page_lists.iter().zip(lists) {
            let start = words[list.start_at as usize] as usize;
            assert_eq!(words[start..][..5], *expected.pages);
        }
    }
}
