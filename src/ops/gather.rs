//! Copies a sequence's keys and values out of its pages, into one contiguous tensor.
//!
//! On the CPU, the calling thread copies one run of one head at a time. On a GPU
//! (`kernels/gather.h`), each thread moves one unit: up to 16 bytes, or one element of FP8.
//!
//! candle's `cat` is not used, because it would take a launch for each page, has no kernel for FP8
//! or for bf16 before sm_80, and aborts when host memory is short.

use std::ops::Range;

use candle_core::{DType, Result, Shape, Tensor};

use super::paged_layer::{PagedLayer, Scales};
use crate::backend::cpu::{Input, NewOutput, Output, copy_elements};
use crate::backend::gpu::interface::{GatherBuffers, GatherParams};
use crate::backend::gpu::{Buffer, Grid, Plan, Unit, View, kernel};
use crate::backend::{self, Allocating, One, Operator};
use crate::layout::{Heads, HeldPages};
use crate::simd::Simd;
use crate::simd::dispatch::{InstructionSet, Kernel};
use crate::simd::e4m3::E4m3;
use crate::simd::row::Row;

const THREADS: usize = 256;

/// Returns the keys and values in `slots`, which are counted along `pages`, as
/// `[2, heads, slots, head_dim]`. An FP8 layer is multiplied by its scales and returned as F32.
pub(crate) fn gather(layer: &PagedLayer, pages: &[u32], slots: Range<usize>) -> Result<Tensor> {
    let (page_count, _, _, page_size, _) = layer.tensor.dims5()?;
    assert!(slots.end <= pages.len() * page_size);
    assert!(pages.iter().all(|&page| (page as usize) < page_count));
    // SAFETY: the assertions above show that `pages` covers the slots, and that the layer has every
    // one of those pages.
    unsafe { backend::allocate(&Gather { pages, slots, scales: layer.scales }, &layer.tensor) }
}

/// The operator behind [`gather`]. Its only input is the layer.
struct Gather<'a> {
    pages: &'a [u32],
    slots: Range<usize>,
    scales: Scales,
}

impl Gather<'_> {
    /// Calls `visit(half, from, to, len)` for each contiguous stretch of the layer that goes into
    /// the result, which is one run of one head.
    ///
    /// `half` is 0 for keys and 1 for values. `from` is an offset into the layer's storage and `to`
    /// an offset into the result. Both count elements, as `len` does.
    fn for_each_stretch(
        &self,
        layer: &Input<'_>,
        mut visit: impl FnMut(usize, usize, usize, usize),
    ) {
        let held = HeldPages { first: 0, pages: self.pages };
        let mut to = 0;
        for (index, half) in Heads::halves(layer.layout()).iter().enumerate() {
            let [_, heads, page_size, head_dim] = half.dims;
            for head in 0..heads {
                let mut slot = self.slots.start;
                while slot < self.slots.end {
                    let place = held.place(page_size, slot);
                    let count = (page_size - place.slot).min(self.slots.end - slot);
                    visit(index, half.offset(place, head), to, count * head_dim);
                    slot += count;
                    to += count * head_dim;
                }
            }
        }
    }

    fn plan(&self, plan: &mut Plan, out: Buffer, layer: View<'_>) -> Result<()> {
        let [keys, _] = Heads::halves(layer.layout);
        let [_, heads, page_size, head_dim] = keys.dims;
        let (kernel, unit) = match (layer.dtype, Unit::widest(&keys, layer.dtype)) {
            (DType::F8E4M3, _) => (kernel!("gather_F8E4M3"), Unit::Bytes1),
            (_, unit) => (kernel!("gather_"[unit]), unit),
        };
        let strides = unit.strides(&keys, layer.dtype);
        let units = head_dim * layer.dtype.size_in_bytes() / unit.bytes();
        let params = GatherParams {
            layer_start: strides.start,
            page_stride: strides.outer,
            heads: heads as u64,
            page_size: page_size as u64,
            first_slot: self.slots.start as u64,
            length: self.slots.len() as u64,
            units: units as u64,
            key_scale: self.scales.keys,
            value_scale: self.scales.values,
        };
        plan.upload_pairs(self.pages);
        let grid = Grid::covering(2 * heads * self.slots.len() * units, THREADS);
        let buffers = GatherBuffers { out, layer: layer.buffer, pages: Buffer::Table };
        plan.launch(kernel, grid, params, buffers)
    }
}

/// Widens an FP8 layer into the result.
impl Kernel for (&Gather<'_>, &NewOutput<'_>, &Input<'_>) {
    type Output = ();

    fn run<S: Simd>(self, simd: S) {
        let (gather, out, layer) = self;
        // SAFETY: the only output is newly allocated, so it is not in the layer's storage.
        let bytes = unsafe { layer.stored::<E4m3>() };
        gather.for_each_stretch(layer, |half, from, to, len| {
            let scale = gather.scales.both()[half] * E4m3::UNIT;
            // SAFETY: the output is newly allocated, so no input is in its storage, and only this
            // thread has it.
            let to = unsafe { out.elements::<f32>(to, len) };
            simd.vectorize(
                #[inline(always)]
                || {
                    to.map_from(
                        simd,
                        Row::new(&bytes[from..][..len]),
                        #[inline(always)]
                        |element| simd.mul(element, simd.splat(scale)),
                    )
                },
            );
        });
    }
}

// SAFETY: a thread reads a listed slot of a listed page, and writes its own unit of the result.
unsafe impl Operator for Gather<'_> {
    type Outputs = One;
    type Inputs = One;

    fn name(&self) -> &'static str {
        "KvCache::read"
    }

    unsafe fn cpu(&self, out: Output<'_>, layer: Input<'_>) -> Result<()> {
        let out = out.as_new()?;
        if layer.dtype() == DType::F8E4M3 {
            InstructionSet::active().run((self, &out, &layer));
            return Ok(());
        }
        let size = layer.dtype().size_in_bytes();
        // SAFETY: each stretch lies inside one page of the layer, and a page is contiguous. The
        // stretches exactly fill the result, which has the layer's dtype and is newly allocated, so
        // it does not overlap the layer.
        self.for_each_stretch(&layer, |_, from, to, len| unsafe {
            copy_elements(
                layer.base().add(from * size),
                out.base().add(to * size),
                (1, 1),
                len,
                size,
            );
        });
        Ok(())
    }

    fn gpu(&self, plan: &mut Plan, out: View<'_>, layer: View<'_>) -> Result<()> {
        self.plan(plan, out.buffer, layer)
    }
}

// SAFETY: every element of the result is written, by a thread on a GPU or as part of a stretch on
// the CPU. Neither kernel loads from the result.
unsafe impl Allocating for Gather<'_> {
    fn result(&self, layer: &&Tensor) -> (Shape, DType) {
        let shape = (2, layer.dims()[2], self.slots.len(), layer.dims()[4]).into();
        (shape, if layer.dtype() == DType::F8E4M3 { DType::F32 } else { layer.dtype() })
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Layout;

    use super::*;
    use crate::backend::gpu::testing::{assert_launches, view};

    #[test]
    fn a_thread_moves_as_much_as_a_rows_alignment_allows() {
        for (head_dim, name) in [(64, "gather_16"), (6, "gather_4"), (5, "gather_2")] {
            let layout = Layout::contiguous((4, 2, 3, 32, head_dim));
            let layer = view(Buffer::Input(0), DType::BF16, &layout);
            let gather = Gather { pages: &[3, 1], slots: 0..40, scales: Scales::ONE };
            assert_launches(&[name], false, |made| gather.plan(made, Buffer::NewOutput(0), layer));
        }
    }
}
