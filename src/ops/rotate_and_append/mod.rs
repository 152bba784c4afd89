//! Fuses all that comes between a layer's projections and its attention into one GPU launch: RoPE
//! on the queries and keys, and the append of the keys and values. There is no CPU kernel.

mod gpu;

use candle_core::{DType, Error, Result, Shape, Tensor};

use super::apart::apart_from;
use super::paged_layer::{PagedLayer, Scales};
use super::rope::Rope;
use super::step_table::{StepTable, StepTableLayout};
use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, Destination, Operator, operands};

/// Returns the rotated queries, and writes the rotated keys and the values to the step's places.
///
/// The results are bit for bit those of two separate rotations and a scatter.
///
/// # Safety
/// - `table` describes a step over the layer's pages.
/// - `q` and `k` have passed [`Rope::check`] for that step's positions.
/// - `q`, `k` and `v` are floats with the step's number of tokens and the layer's `head_dim`.
/// - `k` and `v` have the layer's number of heads, and `q` has at most 2¹⁶ heads.
/// - All tensors are on one GPU.
pub(crate) unsafe fn rotate_and_append(
    rope: &Rope,
    [q, k, v]: [&Tensor; 3],
    layer: &PagedLayer,
    table: &StepTable,
) -> Result<Tensor> {
    // No gradient flows into the cache, so only the other inputs can make the result track one.
    let (k, v) = (k.detach(), v.detach());
    let apart = |input| apart_from(input, &[&layer.tensor]);
    let (q, k, v) = (apart(q)?, apart(&k)?, apart(&v)?);
    let (cos, sin) = (apart(rope.cos())?, apart(rope.sin())?);
    let operator = RotateAndAppend {
        interleaved: rope.is_interleaved(),
        layout: &table.layout,
        group: layer.group,
        scales: layer.scales,
    };
    let outputs =
        Outputs { rotated: Destination::Result, layer: Destination::Existing(&layer.tensor) };
    let inputs =
        Inputs { q: &*q, k: &*k, v: &*v, cos: &*cos, sin: &*sin, step_table: &table.entries };
    // SAFETY: the caller guarantees that the inputs fit the step and the layer, and `apart_from`
    // has copied any input that overlapped the layer.
    unsafe { backend::allocate_and_write(&operator, outputs, inputs) }
}

operands! {
    struct Outputs<T> {
        /// The rotated queries.
        rotated: T,
        layer: T,
    }
}

operands! {
    struct Inputs<T> {
        q: T,
        k: T,
        v: T,
        cos: T,
        sin: T,
        /// The step table, which holds each token's position and place.
        step_table: T,
    }
}

/// The fused operator.
struct RotateAndAppend<'a> {
    interleaved: bool,
    layout: &'a StepTableLayout,
    /// The index of the layer's group, which selects the places in the step table.
    group: usize,
    scales: Scales,
}

// SAFETY: a thread reads from one row of the inputs, and from the RoPE tables at a position that
// has been checked. It writes either to that row of the rotated queries, or to its token's place in
// the layer, which no other token has.
unsafe impl Operator for RotateAndAppend<'_> {
    type Outputs = Outputs;
    type Inputs = Inputs;

    fn name(&self) -> &'static str {
        "rope"
    }

    unsafe fn cpu(&self, _: Outputs<Output<'_>>, _: Inputs<Input<'_>>) -> Result<()> {
        Err(Error::msg("rotate_and_append: the tensors are on the CPU, expected a GPU"))
    }

    fn gpu(
        &self,
        plan: &mut Plan,
        outputs: Outputs<View<'_>>,
        inputs: Inputs<View<'_>>,
    ) -> Result<()> {
        gpu::plan(plan, self, outputs, inputs)
    }
}

// SAFETY: the kernel stores both the rotated pairs and the remaining elements of every query, and
// loads only from its inputs.
unsafe impl Allocating for RotateAndAppend<'_> {
    fn result(&self, inputs: &Inputs<&Tensor>) -> (Shape, DType) {
        backend::result_like(inputs.q)
    }
}
