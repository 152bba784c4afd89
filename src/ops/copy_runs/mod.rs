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

/// Copies between views of four dimensions.
///
/// # Safety
/// They have one shape, dtype and device, are apart and are not empty. `to` is writable.
pub(super) unsafe fn copy_heads(to: &Tensor, from: &Tensor) -> Result<()> {
    let places: Vec<_> = (0..from.dim(0)?).map(|page| Place { page, slot: 0 }).collect();
    let copy = CopyRuns { places: &places, places_at: None, scales: &[1.0] };
    // SAFETY: the caller's promise, and each run fills a page of its own.
    unsafe { backend::write(&copy, &[to], &[from]) }
}

/// Each input goes into the output of its index. With `places_at`, the table that holds the places follows.
pub(super) struct CopyRuns<'a> {
    pub(super) places: &'a [Place],
    pub(super) places_at: Option<u32>,
    /// The scale of each output.
    pub(super) scales: &'a [f32],
}

// SAFETY: the geometry comes from the views, and each run fits its page.
unsafe impl Operator for CopyRuns<'_> {
    fn name(&self) -> &'static str {
        "scatter"
    }

    unsafe fn cpu(&self, outputs: &[Output<'_>], inputs: &[Input<'_>]) -> Result<()> {
        let mut halves = outputs.iter().zip(inputs).zip(self.scales);
        // SAFETY: the caller's promise.
        halves.try_for_each(|((cache, new), &scale)| unsafe {
            cpu::run(cache, new, self.places, scale)
        })
    }

    fn gpu(&self, plan: &mut Plan, outputs: &[View<'_>], inputs: &[View<'_>]) -> Result<()> {
        gpu::plan(plan, self, outputs, inputs)
    }
}
