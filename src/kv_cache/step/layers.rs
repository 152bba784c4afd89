//! What a step does in one layer: rotating, appending and attending.

use candle_core::{Result, Tensor};

use super::Step;
use crate::Rope;
use crate::backend;
use crate::error::Check;
use crate::kv_cache::pool::Entered;
use crate::ops::attention::{self, Scoring};
use crate::ops::paged_layer::PagedLayer;
use crate::ops::rotate_and_append::rotate_and_append;
use crate::ops::scatter::write_runs;
use crate::ops::step_table::StepTable;

/// The cache's workspace, entered and with the step table uploaded. It is `None` if the cache is
/// not on a GPU or the step has no tokens.
pub(super) type OnGpu<'a> = Option<Entered<'a>>;

pub(super) fn step_table_of<'a>(gpu: &'a OnGpu<'_>) -> Option<&'a StepTable> {
    gpu.as_ref()?.step_table()
}

impl Step<'_> {
    /// Enters the workspace, and uploads the step table if this is its first use.
    pub(super) fn on_gpu(&self) -> Result<OnGpu<'_>> {
        let pool = &self.cache.pool;
        let Some(target) = backend::target(pool.device())?.filter(|_| self.packing().tokens() > 0)
        else {
            return Ok(None);
        };
        let mut workspace = pool.workspace().enter()?;
        if workspace.step_table().is_none() {
            workspace.set_step_table(StepTable::upload(self.packing(), target, pool.device())?);
        }
        Ok(Some(workspace))
    }

    /// [`Self::on_gpu`] for a call that needs the step's positions to lie within the RoPE tables.
    /// It records their length in the trace, so that a replay can check its own positions.
    fn on_gpu_with(&self, rope: &Rope) -> Result<OnGpu<'_>> {
        let mut gpu = self.on_gpu()?;
        if let Some(workspace) = &mut gpu {
            workspace.note_rope(rope.positions());
        }
        Ok(gpu)
    }

    /// Rotates `x` at the step's positions. `x` comes with the name by which a refusal calls it.
    pub(crate) fn rotate_as(
        &self,
        check: Check,
        rope: &Rope,
        x: (&str, &Tensor),
    ) -> Result<Tensor> {
        let gpu = self.on_gpu_with(rope)?;
        if self.clamps_for(rope) {
            // SAFETY: `rotate` has a condition only for a step table, and none is passed.
            return unsafe { rope.rotate(check, x, &self.clamped_positions(rope), None) };
        }
        // SAFETY: the step table was made from this packing, so it holds exactly these positions.
        unsafe { rope.rotate(check, x, &self.packing().positions, step_table_of(&gpu)) }
    }

    /// Checks that the layer can take `k` and `v`, and returns it.
    fn check_keys_and_values(
        &self,
        check: Check,
        layer: usize,
        [k, v]: [&Tensor; 2],
    ) -> Result<&PagedLayer> {
        let pages = self.cache.pool.writable_layer(check, layer)?;
        let [keys, _] = &pages.halves;
        let (_, heads, _, head_dim) = keys.dims4()?;
        for (name, new) in [("k", k), ("v", v)] {
            check.shape(name, new, &[self.packing().tokens(), heads, head_dim])?;
            check.float(name, new.dtype())?;
            check.same_device(name, new, keys)?;
        }
        Ok(pages)
    }

    /// [`Step::append`], whose refusals name the call in `check`.
    pub(super) fn append_as(
        &mut self,
        check: Check,
        layer: usize,
        new: [&Tensor; 2],
    ) -> Result<()> {
        let pages = self.check_keys_and_values(check, layer, new)?;
        let gpu = self.on_gpu()?;
        let uploaded = step_table_of(&gpu)
            .map(|table| (&table.entries, table.layout.group(pages.group).places_at));
        let places = self.packing().places(pages.group);
        // SAFETY: the shapes, dtypes and device of the new rows were checked above. The plan
        // gave each token a place of its own in these halves. The step table was made from this
        // packing, so it holds the same places.
        unsafe { write_runs(pages.halves.each_ref(), new, pages.scales, places, uploaded) }?;
        drop(gpu);
        self.appended[layer] = true;
        Ok(())
    }

    /// Checks `q` and the settings against the layer. Returns the settings with the layer's window,
    /// unless they have one of their own.
    fn check_queries(
        &self,
        check: Check,
        layer: usize,
        q: &Tensor,
        scoring: &Scoring,
    ) -> Result<Scoring> {
        let layer = self.cache.pool.layer(check, layer)?;
        let sliding_window = scoring.sliding_window.or(layer.window);
        let scoring = Scoring { sliding_window, ..scoring.clone() };
        scoring.check(check, q, layer, self.packing().tokens())?;
        Ok(scoring)
    }

    /// Rotates `q` and `k` if there is a `rope`, appends `k` and `v`, and attends.
    pub(crate) fn append_and_attend(
        &mut self,
        check: Check,
        layer: usize,
        rope: Option<&Rope>,
        [q, k, v]: [&Tensor; 3],
        scoring: &Scoring,
    ) -> Result<Tensor> {
        self.check_queries(check, layer, q, scoring)?;
        let Some(rope) = rope else {
            self.append_as(check, layer, [k, v])?;
            return self.attend(check, layer, q, scoring);
        };
        let gpu = self.on_gpu_with(rope)?;
        // The fused kernel reads its positions from the step table, where they are not clamped.
        let rotated = match step_table_of(&gpu).filter(|_| !self.clamps_for(rope)) {
            Some(table) => {
                rope.check(check, ("q", q), &self.packing().positions)?;
                let pages = self.check_keys_and_values(check, layer, [k, v])?;
                // SAFETY: `q` has passed `check_queries` and `Rope::check`, and `k` and `v` have
                // passed `check_keys_and_values`. So `k` matches `q` in all that `Rope::check`
                // looks at. The step table was made from this packing.
                let rotated = unsafe { rotate_and_append(rope, [q, k, v], pages, table) }?;
                drop(gpu);
                self.appended[layer] = true;
                rotated
            }
            None => {
                drop(gpu);
                let rotated = self.rotate_as(check, rope, ("q", q))?;
                self.append_as(check, layer, [&self.rotate_as(check, rope, ("k", k))?, v])?;
                rotated
            }
        };
        self.attend(check, layer, &rotated, scoring)
    }

    /// Attends to the layer's keys and values, which this step must have appended to already.
    pub(crate) fn attend(
        &self,
        check: Check,
        layer: usize,
        q: &Tensor,
        scoring: &Scoring,
    ) -> Result<Tensor> {
        let scoring = self.check_queries(check, layer, q, scoring)?;
        self.check_appended(check, layer)?;
        let mut gpu = self.on_gpu()?;
        let uploaded = gpu.as_mut().and_then(Entered::for_attention);
        let pages = self.cache.pool.layer(check, layer)?;
        // SAFETY: `q` has passed `Scoring::check` for this layer, and the packing lists this
        // cache's pages. The step table was made from that packing. The workspace is held, so no
        // other launch that uses the arrival counters can run beside this one.
        unsafe { attention::attend(q, pages, self.packing(), &scoring, uploaded) }
    }

    /// Checks that the layer has this step's keys and values, which a shared layer gets from its source.
    pub(super) fn check_appended(&self, check: Check, layer: usize) -> Result<()> {
        match self.cache.pool.source_of(layer) {
            Some(source) if self.appended[source] => Ok(()),
            Some(source) if source != layer => {
                let found = format_args!("{layer} shares the keys and values of layer {source}");
                Err(check.refusal("layer", found, "an append to that layer first"))
            }
            _ => check.value(false, "layer", layer, "a layer that this step has appended to"),
        }
    }
}
