//! The kernel that copies runs of consecutive tokens into pages.
//!
//! It serves `scatter`, the cache's appends, and the copies that separate an input from an output. Those callers
//! check the arguments.

mod cpu;
mod gpu;

use candle_core::{Result, Tensor};

use super::paged_layer::Scales;
use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Operator, operands};
use crate::layout::Place;

/// Copies `from` into `to`. Both are views of four dimensions.
///
/// # Safety
/// The views have the same shape, dtype and device, do not overlap, and are not empty. `to` is
/// writable.
pub(super) unsafe fn copy_heads(to: &Tensor, from: &Tensor) -> Result<()> {
    let places: Vec<_> = (0..from.dim(0)?).map(|page| Place { page, slot: 0 }).collect();
    let copy = CopyRuns { places: &places, places_at: None, scales: Scales::ONE };
    let caches = Caches { k: Some(to), v: None };
    let inputs = Inputs { k: Some(from), v: None, step_table: None };
    // SAFETY: the caller guarantees that the views are alike and apart, and that `to` is writable.
    // Each run exactly fills a page of its own.
    unsafe { backend::write(&copy, caches, inputs) }
}

operands! {
    /// A call writes the keys, the values or both.
    pub(super) struct Caches<T> {
        pub(super) k: Option<T>,
        pub(super) v: Option<T>,
    }
}

operands! {
    /// The new rows for each of the [`Caches`] that is present.
    pub(super) struct Inputs<T> {
        pub(super) k: Option<T>,
        pub(super) v: Option<T>,
        /// The step table, if [`CopyRuns::places_at`] is set.
        pub(super) step_table: Option<T>,
    }
}

/// The keys or the values of a call.
#[derive(Clone, Copy)]
struct Half<C, N> {
    cache: C,
    new: N,
    scale: f32,
}

/// The operator that copies new rows into caches.
pub(super) struct CopyRuns<'a> {
    /// The place of each run's first token.
    pub(super) places: &'a [Place],
    /// The offset, in `u32`s, at which the step table holds the same places.
    pub(super) places_at: Option<u32>,
    /// Floats are divided by these on their way into FP8.
    pub(super) scales: Scales,
}

impl CopyRuns<'_> {
    /// The halves that the call has, keys first.
    fn halves<C, N>(
        &self,
        caches: Caches<C>,
        inputs: Inputs<N>,
    ) -> impl Iterator<Item = Half<C, N>> {
        let half = |cache: Option<C>, new: Option<N>, scale| {
            Some(Half { cache: cache?, new: new?, scale })
        };
        let keys = half(caches.k, inputs.k, self.scales.keys);
        let values = half(caches.v, inputs.v, self.scales.values);
        keys.into_iter().chain(values)
    }
}

// SAFETY: the kernels take all sizes and strides from the views, and each run fits its page.
unsafe impl Operator for CopyRuns<'_> {
    type Outputs = Caches;
    type Inputs = Inputs;

    fn name(&self) -> &'static str {
        "scatter"
    }

    unsafe fn cpu(&self, caches: Caches<Output<'_>>, inputs: Inputs<Input<'_>>) -> Result<()> {
        // SAFETY: `copy_heads` and `write_runs`, which make this operator, both ensure that the
        // runs do not overlap and that the new rows are apart from the caches.
        self.halves(caches, inputs).try_for_each(|half| unsafe {
            cpu::run(&half.cache, &half.new, self.places, half.scale)
        })
    }

    fn gpu(
        &self,
        plan: &mut Plan,
        caches: Caches<View<'_>>,
        inputs: Inputs<View<'_>>,
    ) -> Result<()> {
        gpu::plan(plan, self, caches, inputs)
    }
}
