//! Causal attention over a cache's pages, in place.

mod cpu;
mod gpu;

use std::borrow::Cow;
use std::f64::consts::LOG2_E;

use candle_core::{Error, Result, Tensor};

pub(crate) use self::gpu::{Arrivals, Work};
use self::gpu::{Choice, Problem};
use super::apart::contiguous_copy;
use super::packing::Packing;
use super::paged_layer::{PagedLayer, Scales};
use super::step_table::StepTable;
use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, Operator};
use crate::error::Check;

/// A GPU's warp keeps its rows' sums in registers.
const MAX_HEAD_DIM: usize = 512;
/// Far more than any model has. It bounds a thread's working memory.
const MAX_HEADS: usize = 1 << 16;

/// How a query and a key make a score, and which keys count.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scoring {
    /// `1 / sqrt(head_dim)` by default.
    pub(crate) scale: Option<f32>,
    pub(crate) sliding_window: Option<usize>,
    pub(crate) soft_cap: Option<f32>,
    /// A score for each query head, which joins the softmax's sum and has no value.
    pub(crate) sinks: Option<Tensor>,
    /// Keeps a GPU on the plain kernel, whose weights stay in f32.
    pub(crate) avoids_tensor_cores: bool,
}

impl Scoring {
    /// Checks the settings, and that `q` fits the layer.
    pub(crate) fn check(
        &self,
        check: Check,
        q: &Tensor,
        layer: &PagedLayer,
        tokens: usize,
    ) -> Result<()> {
        let Self { scale, sliding_window, soft_cap, .. } = *self;
        scale.map_or(Ok(()), |scale| check.non_negative("scale", scale))?;
        check.value(sliding_window != Some(0), "sliding_window", 0, "1 or more")?;
        if let Some(most) = layer.window {
            let expected = format_args!("at most the {most} tokens of the layer's window");
            check.value(self.window() <= most, "sliding_window", sliding_window, expected)?;
        }
        if let Some(cap) = soft_cap {
            check.value(
                (1e-30..=1e30).contains(&cap),
                "soft_cap",
                cap,
                "a value from 1e-30 to 1e30",
            )?;
        }
        let (_, _, kv_heads, _, head_dim) = layer.tensor.dims5()?;
        let most = format_args!("at most {MAX_HEAD_DIM}");
        check.value(head_dim <= MAX_HEAD_DIM, "head_dim", head_dim, most)?;
        let in_groups =
            |heads: usize| (1..=MAX_HEADS).contains(&heads) && heads.is_multiple_of(kv_heads);
        if !matches!(*q.dims(), [t, heads, d] if (t, d) == (tokens, head_dim) && in_groups(heads)) {
            let expected = format_args!(
                "[{tokens}, heads, {head_dim}], with heads a multiple of {kv_heads} up to {MAX_HEADS}"
            );
            return Err(check.wrong_shape("q", q, expected));
        }
        check.float("q", q.dtype())?;
        check.same_device("q", q, &layer.tensor)?;
        self.sinks.as_ref().map_or(Ok(()), |sinks| {
            check.shape("sinks", sinks, &q.dims()[1..2])?;
            check.float("sinks", sinks.dtype())?;
            check.same_device("sinks", sinks, q)
        })
    }

    /// In powers of two, a score is the product of a stored key and a query that was multiplied by the first
    /// factor. If there is a second, the score is that factor times the product's `tanh`.
    fn factors(&self, head_dim: usize, key_scale: f32) -> (f32, Option<f32>) {
        let scale = self.scale.map_or(1.0 / (head_dim as f64).sqrt(), f64::from);
        let scale = scale * f64::from(key_scale);
        match self.soft_cap.map(f64::from) {
            Some(cap) => ((scale / cap) as f32, Some((cap * LOG2_E) as f32)),
            None => ((scale * LOG2_E) as f32, None),
        }
    }

    fn window(&self) -> usize {
        self.sliding_window.unwrap_or(usize::MAX)
    }
}

/// On a GPU, `uploaded` has the step's table, and the counters that its calls share.
///
/// # Safety
/// `q` has passed [`Scoring::check`] for `layer`, which has the pages of `packing`. On a GPU the table is
/// that of `packing`, and no launch that uses the counters can run beside this call's.
pub(crate) unsafe fn attend(
    q: &Tensor,
    layer: &PagedLayer,
    packing: &Packing,
    scoring: &Scoring,
    uploaded: Option<(&StepTable, &mut Arrivals)>,
) -> Result<Tensor> {
    let operator =
        Attention { packing, scoring, group: layer.group, scales: layer.scales, on_gpu: None };
    let layer = &layer.tensor;
    let sinks = scoring.sinks.as_ref().unwrap_or(layer);
    let Some((table, arrivals)) = uploaded else {
        // SAFETY: the caller's promise.
        return unsafe { backend::allocate(&operator, [q, layer, sinks]) };
    };
    let (_, _, _, page_size, head_dim) = layer.dims5()?;
    let problem = Problem {
        query_dtype: q.dtype(),
        cache_dtype: layer.dtype(),
        page_bytes: layer.stride()[0] * layer.dtype().size_in_bytes(),
        page_size,
        head_dim,
        allows_tensor_cores: !scoring.avoids_tensor_cores,
    };
    let choice = gpu::choose(&table.target, &problem);
    let operator = Attention { on_gpu: Some((choice, table)), ..operator };
    if let Choice::Plain = choice {
        // SAFETY: the caller's promise.
        return unsafe { backend::allocate(&operator, [q, layer, sinks, &table.words]) };
    }
    // An odd view is copied. Falling back for it would make the bits depend on the view.
    let aligned = match gpu::takes_view(q.layout(), q.dtype()) {
        true => Cow::Borrowed(q),
        false => Cow::Owned(contiguous_copy(q)?),
    };
    let earlier = arrivals.clone();
    let counters = arrivals.for_rows(q.elem_count() / head_dim, q.device())?;
    let inputs = [&aligned, layer, sinks, &table.words, q];
    // SAFETY: the caller's promise. The queries are now aligned, and no user can reach the counters.
    unsafe { backend::allocate_and_write(&operator, &[&counters], &inputs) }
        // A call that was too large must not leave its counters behind.
        .inspect_err(|_| *arrivals = earlier)
}

/// Inputs: the queries, the layer, the sinks or else the layer again, and on a GPU the step's table. Tensor
/// cores also write the arrivals, and take the queries as they were given last, only so that a gradient
/// through a copy is refused too.
struct Attention<'a> {
    packing: &'a Packing,
    scoring: &'a Scoring,
    /// The layer's group and scales.
    group: usize,
    scales: Scales,
    on_gpu: Option<(Choice, &'a StepTable)>,
}

// SAFETY: the kernels follow the step's table, whose pages the layer has and whose tokens the queries have.
// They write only the result, their scratch and the arrivals of the queries' rows.
unsafe impl Operator for Attention<'_> {
    fn name(&self) -> &'static str {
        "attention"
    }

    unsafe fn cpu(&self, outputs: &[Output<'_>], inputs: &[Input<'_>]) -> Result<()> {
        let sinks = self.scoring.sinks.as_ref().map(|_| &inputs[2]);
        cpu::run(self, &outputs[0].as_new()?, &inputs[0], &inputs[1], sinks)
    }

    fn gpu(&self, plan: &mut Plan, outputs: &[View<'_>], inputs: &[View<'_>]) -> Result<()> {
        let (choice, table) =
            self.on_gpu.ok_or_else(|| Error::msg("attention: the step was not uploaded"))?;
        let call = gpu::Call {
            scoring: self.scoring,
            scales: self.scales,
            layout: &table.layout,
            pages: table.layout.group(self.group),
            out: outputs[0],
            q: inputs[0],
            layer: inputs[1],
            sinks: inputs[2],
            table: inputs[3],
        };
        gpu::plan(plan, choice, &call, &outputs[1..])
    }
}

// SAFETY: every token belongs to one sequence, and each of its heads is stored by the block that
// attends for it or by the merge of its splits. Nothing loads from the output.
unsafe impl Allocating for Attention<'_> {}
