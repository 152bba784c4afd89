//! On a GPU, copies a sequence's keys and values out of its pages with `kernels/gather.h`.
//!
//! candle's `cat` would take a launch for each page, and has none for bf16 before sm_80.

use candle_core::{DType, Error, Layout, Result, Shape, Tensor};

use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::interface::GatherParams;
use crate::backend::gpu::{Buffer, Grid, Plan, Unit, View, kernel};
use crate::backend::{self, Allocating, Operator};
use crate::layout::Heads;

const THREADS: usize = 256;

/// The first `length` keys and values in `pages`, as `[2, heads, length, head_dim]`.
///
/// # Safety
/// `layer` is a contiguous `[pages, 2, heads, page_size, head_dim]` on a GPU. It has these pages, and they
/// hold `length` tokens.
pub(crate) unsafe fn gather(layer: &Tensor, pages: &[u32], length: usize) -> Result<Tensor> {
    // SAFETY: the caller's promise.
    unsafe { backend::allocate(&Gather { pages, length }, [layer]) }
}

/// Input: the layer.
struct Gather<'a> {
    pages: &'a [u32],
    length: usize,
}

impl Gather<'_> {
    fn plan(&self, plan: &mut Plan, out: Buffer, layer: View<'_>) -> Result<()> {
        let (_, _, heads, page_size, head_dim) = layer.layout.shape().dims5()?;
        let start = layer.layout.start_offset();
        let one_row = Layout::contiguous_with_offset((1, 1, head_dim), start);
        let unit = Unit::widest(&Heads::new(&one_row), layer.dtype);
        let in_units = |elements: usize| elements * layer.dtype.size_in_bytes() / unit.bytes();
        let params = GatherParams {
            layer_start: in_units(start) as u64,
            heads: heads as u64,
            page_size: page_size as u64,
            length: self.length as u64,
            units: in_units(head_dim) as u64,
        };
        plan.upload_pairs(self.pages);
        let grid = Grid::covering(2 * heads * self.length * in_units(head_dim), THREADS);
        plan.launch(kernel!("gather_"[unit]), grid, params, [out, layer.buffer, Buffer::Table])
    }
}

// SAFETY: a thread reads a slot below `length` of a listed page, and writes its own unit of the result.
unsafe impl Operator for Gather<'_> {
    fn name(&self) -> &'static str {
        "KvCache::read"
    }

    unsafe fn cpu(&self, _: &[Output<'_>], _: &[Input<'_>]) -> Result<()> {
        Err(Error::msg("gather: the layer is on the CPU, expected a GPU"))
    }

    fn gpu(&self, plan: &mut Plan, outputs: &[View<'_>], inputs: &[View<'_>]) -> Result<()> {
        self.plan(plan, outputs[0].buffer, inputs[0])
    }
}

// SAFETY: there is a thread for every unit of the result, and none loads from it.
unsafe impl Allocating for Gather<'_> {
    fn result(&self, layer: &Shape, dtype: DType) -> (Shape, DType) {
        ((2, layer.dims()[2], self.length, layer.dims()[4]).into(), dtype)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::gpu::testing::{assert_launches, view};

    #[test]
    fn a_thread_moves_as_much_as_a_rows_alignment_allows() {
        for (head_dim, name) in [(64, "gather_16"), (6, "gather_4"), (5, "gather_2")] {
            let layout = Layout::contiguous((4, 2, 3, 32, head_dim));
            let layer = view(Buffer::Input(0), DType::BF16, &layout);
            let gather = Gather { pages: &[3, 1], length: 40 };
            assert_launches(&[name], false, |made| gather.plan(made, Buffer::NewOutput(0), layer));
        }
    }
}
