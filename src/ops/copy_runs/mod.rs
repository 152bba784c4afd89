//! The kernel that copies runs of consecutive tokens into pages.
//!
//! It serves `scatter`, the cache's appends, and the copies that separate an input from an output. Those callers
//! check the arguments.

mod cpu;
mod gpu;

use candle_core::{Result, Tensor};

use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Operator};
use crate::layout::Place;

/// Copies `from` into `to`. Both are views of four dimensions.
///
/// # Safety
/// The views have the same shape, dtype and device, do not overlap, and are not empty. `to` is
/// writable.
pub(super) unsafe fn copy_heads(to: &Tensor, from: &Tensor) -> Result<()> {
    let places: Vec<_> = (0..from.dim(0)?).map(|page| Place { page, slot: 0 }).collect();
    let copy = CopyRuns { places: &places, places_at: None, scales: &[1.0] };
    // SAFETY: the caller guarantees that the views are alike and apart, and that `to` is writable.
    // Each run exactly fills a page of its own.
    unsafe { backend::write(&copy, &[to], &[from]) }
}

/// The operator that copies input `i`, which holds new rows, into output `i`, which is a cache. If
/// `places_at` is set, the step table follows as the last input.
pub(super) struct CopyRuns<'a> {
    /// The place of each run's first token.
    pub(super) places: &'a [Place],
    /// The offset, in `u32`s, at which the step table holds the same places.
    pub(super) places_at: Option<u32>,
    /// The scale of each output, by which floats are divided on their way into FP8.
    pub(super) scales: &'a [f32],
}

// SAFETY: the kernels take all sizes and strides from the views, and each run fits its page.
unsafe impl Operator for CopyRuns<'_> {
    fn name(&self) -> &'static str {
        "scatter"
    }

    unsafe fn cpu(&self, outputs: &[Output<'_>], inputs: &[Input<'_>]) -> Result<()> {
        let mut halves = outputs.iter().zip(inputs).zip(self.scales);
        // SAFETY: `copy_heads` and `write_runs`, which make this operator, both ensure that the
        // runs do not overlap and that the new rows are apart from the caches.
        halves.try_for_each(|((cache, new), &scale)| unsafe {
            cpu::run(cache, new, self.places, scale)
        })
    }

    fn gpu(&self, plan: &mut Plan, outputs: &[View<'_>], inputs: &[View<'_>]) -> Result<()> {
        gpu::plan(plan, self, outputs, inputs)
    }
}
