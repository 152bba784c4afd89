//! Reads tokens back from a pool's blocks, as tensors.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::Pool;
use crate::backend::runs_on_host;
use crate::error::Check;
use crate::layout::HeldPages;
use crate::ops::gather::gather;

impl Pool {
    /// The keys and values in `slots` along the `held` blocks, where `slots` ends with the last token.
    /// They are views if they need no conversion and one page holds them, and copies otherwise.
    pub(crate) fn read(
        &self,
        check: Check,
        layer: usize,
        held: HeldPages<'_>,
        slots: Range<usize>,
    ) -> Result<(Tensor, Tensor)> {
        let own = self.layer(check, layer)?;
        let (_, _, heads, page_size, head_dim) = own.tensor.dims5()?;
        let expected = format_args!("at most the sequence's length, {}", slots.end);
        check.value(slots.start <= slots.end, "start", slots.start, expected)?;
        let first_held = held.first * page_size;
        if slots.start < first_held {
            let found = format_args!("{layer} has freed the pages before token {first_held}");
            let expected =
                format_args!("a call of `read_from` that starts at {first_held} or later");
            return Err(check.refusal("layer", found, expected));
        }

        let _in_order =
            (!runs_on_host(self.device())).then(|| self.workspace.enter()).transpose()?;
        let is_fp8 = own.tensor.dtype() == DType::F8E4M3;
        let pages = &held.pages[slots.start / page_size - held.first..];
        let first_slot = slots.start % page_size;
        let both = if is_fp8 && slots.is_empty() {
            // Metal has no empty buffers.
            Tensor::zeros((2, heads, 1, head_dim), DType::F32, self.device())?.narrow(2, 0, 0)?
        } else if is_fp8 || pages.len() > 1 {
            gather(own, pages, first_slot..first_slot + slots.len())?
        } else {
            let page = pages.first().map_or(0, |&page| page as usize);
            own.tensor.narrow(0, page, 1)?.squeeze(0)?.narrow(2, first_slot, slots.len())?
        };
        let half = |index| both.narrow(0, index, 1)?.squeeze(0);
        Ok((half(0)?, half(1)?))
    }
}
