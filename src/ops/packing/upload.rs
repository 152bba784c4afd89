//! A step's one upload, which serves every layer.

use candle_core::{Device, Error, Result, Tensor};

use super::{PackedSequence, Packing};
use crate::backend::gpu::interface::{CachePlace, KEYS_PER_SPLIT, StepOffsets, StepToken};
use crate::backend::gpu::{in_words, push_words};
use crate::backend::runs_on_host;

/// A sequence with more new tokens fills a GPU without splitting its keys.
const MOST_SPLIT_TOKENS: usize = 8;

#[derive(Debug)]
pub(crate) struct Uploaded {
    /// Words in I64, which start with the tokens' places.
    pub(crate) table: Tensor,
    pub(crate) offsets: StepOffsets,
}

/// Into how many pieces attention cuts a sequence's keys. It depends on no other sequence.
fn splits(sequence: &PackedSequence) -> usize {
    match sequence.tokens.len() {
        ..=MOST_SPLIT_TOKENS => sequence.length().div_ceil(KEYS_PER_SPLIT),
        _ => 1,
    }
}

impl Packing {
    /// Uploads the table, if `device` needs one.
    pub(crate) fn upload(&mut self, device: &Device) -> Result<()> {
        if runs_on_host(device) || self.tokens() == 0 {
            return Ok(());
        }
        let mut tokens = vec![StepToken::default(); self.tokens()];
        let (mut items, mut split_tokens, mut split_items) = (Vec::new(), Vec::new(), 0);
        // Split tokens come first, so that an item's number is also that of its partial result.
        for split in [true, false] {
            for sequence in self.sequences.iter().filter(|&s| (splits(s) > 1) == split) {
                for token in sequence.tokens.clone() {
                    tokens[token] = StepToken {
                        slot: sequence.slot(token) as u32,
                        subtree_start: self.subtrees[token].start,
                        subtree_end: self.subtrees[token].end,
                        first_token: sequence.tokens.start as u32,
                        end_token: sequence.tokens.end as u32,
                        first_page: sequence.pages.start as u32,
                        first_item: items.len() as u32,
                        splits: splits(sequence) as u32,
                    };
                    items.extend(std::iter::repeat_n(token as u32, splits(sequence)));
                    if split {
                        split_tokens.push(token as u32);
                        split_items = items.len() as u64;
                    }
                }
            }
        }
        if u32::try_from(items.len().max(self.pages.len())).is_err() {
            return Err(Error::msg(
                "KvCache: a step lists more pages or pieces of work than fit 32 bits",
            ));
        }

        let mut table = Vec::new();
        push_words(&mut table, self.places.iter().map(|&place| CachePlace::from(place)));
        let offsets = StepOffsets {
            tokens_at: 2 * push_words(&mut table, tokens),
            positions_at: 2 * push_words(&mut table, in_words(&self.positions)),
            pages_at: 2 * push_words(&mut table, in_words(&self.pages)),
            items_at: 2 * push_words(&mut table, in_words(&items)),
            split_tokens_at: 2 * push_words(&mut table, in_words(&split_tokens)),
            items: items.len() as u64,
            split_items,
            split_tokens: split_tokens.len() as u64,
        };
        let table = Tensor::from_iter(table.into_iter().map(u64::cast_signed), device)?;
        self.uploaded = Some(Uploaded { table, offsets });
        Ok(())
    }
}
