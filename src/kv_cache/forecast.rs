//! What a scheduler has to know of the cache's room beyond the next step.
//!
//! Room is counted in blocks. A block is one page of one group of layers, so without windows it is a page.

use candle_core::{Device, Result};

use super::reservation::MAX_WINDOWED_LENGTH;
use super::{KvCache, SequenceId};
use crate::error::Check;

impl KvCache {
    pub(crate) fn device(&self) -> &Device {
        self.storage.device()
    }

    pub(crate) fn sequence_count(&self) -> usize {
        self.sequences.live.len()
    }

    /// How many sequences the cache can hold at once. Only a dense cache has a limit.
    pub(crate) fn max_sequences(&self) -> usize {
        let geometry = self.sequences.geometry;
        if geometry.dense { geometry.pages } else { usize::MAX }
    }

    /// The length that a sequence is sure to reach if it is alone in the cache and brings one token
    /// in each step.
    pub(crate) fn max_length(&self) -> usize {
        let windows = &self.sequences.windows;
        let geometry = self.sequences.geometry;
        if geometry.dense {
            return geometry.page_size;
        }
        // The pool is divided equally among the groups. A group whose window needs fewer pages than
        // that leaves the rest to the others, so the shortest windows are served first.
        let mut spans = Vec::from_iter(windows.iter().map(|&window| self.span(window, 1)));
        spans.sort_unstable();
        let has_window = windows.iter().any(|&window| window != usize::MAX);
        let limit = if has_window { MAX_WINDOWED_LENGTH } else { usize::MAX };
        let mut blocks = self.sequences.pages.total();
        for (served, &span) in spans.iter().enumerate() {
            let per_group = blocks / (spans.len() - served);
            if span > per_group {
                return limit.min(per_group.saturating_mul(geometry.page_size));
            }
            blocks -= span;
        }
        limit
    }

    pub(crate) fn free_blocks(&self) -> usize {
        self.sequences.pages.free()
    }

    /// How many blocks make a page that holds its tokens in every layer.
    pub(crate) fn blocks_per_page(&self) -> usize {
        self.sequences.groups()
    }

    /// The maximum number of further blocks that a sequence holds at any time while it grows to
    /// `length`, in steps of up to `step_tokens`. This includes the copy of its last page, if a
    /// fork shares that page.
    pub(crate) fn blocks_to_grow(
        &self,
        sequence: SequenceId,
        length: usize,
        step_tokens: usize,
    ) -> Result<usize> {
        let sequence = self.sequences.get(Check("KvCache"), sequence)?;
        let page_size = self.page_size();
        let groups = sequence.lists.iter().zip(&self.sequences.windows);
        let blocks = groups.map(|(list, &window)| {
            let peak =
                (length.div_ceil(page_size) - list.first()).min(self.span(window, step_tokens));
            let written = list.get(sequence.length / page_size);
            let is_copied = written.is_some_and(|page| self.sequences.pages.owners(page) > 1);
            peak.saturating_sub(list.held().len()) + usize::from(is_copied)
        });
        Ok(blocks.sum())
    }

    /// The maximum number of pages that a step's `new_tokens`, and the earlier tokens that they see
    /// through `window`, can lie on.
    fn span(&self, window: usize, new_tokens: usize) -> usize {
        let after_first = (window - 1).saturating_add(new_tokens - 1);
        after_first.div_ceil(self.page_size()).saturating_add(1)
    }
}
