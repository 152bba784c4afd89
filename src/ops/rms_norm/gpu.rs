//! The launch of `kernels/rms_norm.h`.

use candle_core::{Layout, Result};

use crate::backend::gpu::Buffer::{Input, Output};
use crate::backend::gpu::interface::RmsNormParams;
use crate::backend::gpu::{Plan, View, for_each_geometry};
use crate::layout::Rows;

/// The inputs are `x`, a residual if there is one, and the weight. The sums follow `out`.
pub(super) fn plan(out: &Layout, inputs: &[View<'_>], eps: f32) -> Result<Plan> {
    let (other, last) = (inputs.len() - 2, inputs.len() - 1);
    let (x, weight) = (inputs[0], inputs[last]);
    let (mut plan, row) = (Plan::default(), Rows::new(weight.layout));
    let (weight_start, weight_stride) = (row.offset(0) as u64, row.stride as u64);
    let (to_sum, adds) = (out.shape().elem_count() as u64, if other > 0 { "add_" } else { "" });
    for_each_geometry([out, x.layout, inputs[other].layout], |rows, grid| {
        let params = RmsNormParams { rows, weight_start, weight_stride, to_sum, eps, unused: 0 };
        let variant = format_args!("{adds}{:?}_{:?}", x.dtype, weight.dtype);
        plan.launch(variant, grid, params, [Output(0), Input(0), Input(other), Input(last)])
    })?;
    Ok(plan)
}
