//! A step's one upload, which serves every layer.
//!
//! ```text
//! [ tokens | positions | token IDs | last tokens | attention's lists of work |
//!   for each group of layers: the tokens' places, and each sequence's origin | the lists of pages ]
//! ```
//!
//! A sequence's *origin* is the word at which its page 0 would be listed. It is signed, since the list leaves
//! out the pages that a window has freed.
//!
//! In a decode step, all parts but the last have sizes that follow from the number of sequences. So do all
//! offsets, grids and launch parameters then, and kernels read the rest from the table. That lets one
//! recording of the launches serve every such step.

use candle_core::{Device, Error, Result, Tensor};

use super::attention::Work;
use super::packing::Packing;
use crate::backend::cpu::fits_in_memory;
use crate::backend::gpu::Target;
use crate::backend::gpu::interface::{CachePlace, SPLIT_MULTIPLE, Shared};
use crate::layout::HeldPages;

/// Steps of more tokens check first that the host has the memory for their table.
const MANY_TOKENS: usize = 1 << 16;

/// The words of a table, as it is written.
#[derive(Debug, Default)]
pub(crate) struct Words(Vec<u32>);

impl Words {
    /// Appends a part, and returns its offset. Parts start at multiples of 16 bytes.
    ///
    /// An offset is good only if the finished table has fewer than 2³¹ words.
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

    /// Appends a sequence's list of pages, and returns its origin.
    fn push_pages(&mut self, held: HeldPages<'_>, page_size: usize) -> u32 {
        // Tensor cores look up every page of a tile, even those that they do not read.
        let first_in_tile = held.first * page_size / SPLIT_MULTIPLE * SPLIT_MULTIPLE / page_size;
        let origin = (self.0.len() as u32).wrapping_sub(first_in_tile as u32);
        self.0.extend(std::iter::repeat_n(0, held.first - first_in_tile));
        self.0.extend(held.pages);
        origin
    }
}

/// Where the table describes the pages of one group of layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GroupLayout {
    /// The place to which each token's keys and values go.
    pub(crate) places_at: u32,
    /// The origin of each sequence.
    pub(crate) origins_at: u32,
}

/// Where a table's parts are, in words. It starts with the tokens.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TableLayout {
    pub(crate) positions_at: u32,
    /// These are zeros, unless a graph is to read them.
    pub(crate) ids_at: u32,
    pub(crate) last_tokens_at: u32,
    pub(crate) work: Work,
    groups: Vec<GroupLayout>,
}

impl TableLayout {
    /// Lays a step out, and gives the table's words.
    pub(crate) fn new(packing: &Packing, target: &Target) -> Result<(Self, Vec<u32>)> {
        // This allows for the lists of work, and for the vector's growth.
        let (tokens, words_per_token) = (packing.tokens(), 48 + 12 * packing.groups());
        if tokens > MANY_TOKENS && !fits_in_memory::<u32>(tokens * words_per_token) {
            return Err(Error::Msg(format!(
                "KvCache: the table of a step of {tokens} tokens does not fit in memory"
            )));
        }
        let mut words = Words::default();
        words.push_structs(packing.step_tokens());
        let positions_at = words.push(packing.positions.iter().copied());
        let ids_at = words.push(std::iter::repeat_n(0, packing.tokens()));
        let last_tokens_at = words.push(packing.last_tokens());
        let work = Work::push(&mut words, packing, target);
        let mut groups = Vec::new();
        for group in 0..packing.groups() {
            let places = packing.places(group).iter().map(|&at| CachePlace::from(at));
            let places_at = words.push_structs(places);
            let origins_at = words.push(std::iter::repeat_n(0, packing.sequences.len()));
            groups.push(GroupLayout { places_at, origins_at });
        }
        for (group, layout) in groups.iter().enumerate() {
            for sequence in &packing.sequences {
                let origin = words.push_pages(packing.pages_of(group, sequence), packing.page_size);
                words.0[layout.origins_at as usize + sequence.index] = origin;
            }
        }
        if i32::try_from(words.0.len().max(work.partial_room())).is_err() {
            return Err(Error::msg(
                "KvCache: a step lists more pages or pieces of work than fit 31 bits",
            ));
        }
        Ok((Self { positions_at, ids_at, last_tokens_at, work, groups }, words.0))
    }

    pub(crate) fn group(&self, group: usize) -> GroupLayout {
        self.groups[group]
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
        let (layout, words) = TableLayout::new(packing, &target)?;
        let len = words.len();
        Ok(Self { target, layout, words: Tensor::from_vec(words, len, device)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(sequences: &[(usize, usize)], windows: &[usize], target: &Target) -> TableLayout {
        let packing = Packing::in_groups(sequences, windows);
        let (mut layout, _) = TableLayout::new(&packing, target).unwrap();
        layout.work.make_room_for_replays();
        layout
    }

    #[test]
    fn a_decode_steps_layout_follows_from_its_number_of_sequences() {
        let short = [(0, 1), (5, 1), (40, 1)];
        let long = [(100_000, 1), (511, 1), (8192, 1)];
        for (target, _) in Target::ALL {
            for windows in [&[usize::MAX][..], &[usize::MAX, 1024, 7]] {
                let layout = |sequences| layout(sequences, windows, &target);
                assert_eq!(layout(&short), layout(&long));
                assert_ne!(layout(&short), layout(&short[..2]));
            }
        }
    }

    #[test]
    fn each_held_page_is_found_from_its_origin() {
        let packing = Packing::in_groups(&[(1_000_040, 1), (5, 40)], &[4096, 7]);
        let (layout, words) = TableLayout::new(&packing, &Target::SM_90).unwrap();
        assert!(words.len() < 2000, "freed pages are not listed");
        for (group, layout) in layout.groups.iter().enumerate() {
            for sequence in &packing.sequences {
                let origin = words[layout.origins_at as usize + sequence.index].cast_signed();
                let held = packing.pages_of(group, sequence);
                let start = held.first.checked_add_signed(origin as isize).unwrap();
                assert_eq!(words[start..][..held.pages.len()], *held.pages);
            }
        }
    }
}
