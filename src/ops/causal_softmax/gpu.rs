//! The launch of `kernels/causal_softmax.h`.

use candle_core::{D, Result};

use crate::backend::gpu::Buffer::{Input, Output};
use crate::backend::gpu::interface::CausalSoftmaxParams;
use crate::backend::gpu::{Plan, View, for_each_geometry};

pub(super) fn plan(out: View<'_>, x: View<'_>) -> Result<Plan> {
    let (mut plan, rows_per_matrix) = (Plan::default(), x.layout.dim(D::Minus2)? as u64);
    for_each_geometry([out.layout, x.layout, x.layout], |rows, grid| {
        let params = CausalSoftmaxParams { rows, rows_per_matrix };
        plan.launch(format_args!("{:?}", x.dtype), grid, params, [Output(0), Input(0)])
    })?;
    Ok(plan)
}
