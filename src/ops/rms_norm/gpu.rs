//! The launch of `kernels/rms_norm.h`.

use candle_core::Result;

use crate::backend::gpu::Buffer::{Input, Output};
use crate::backend::gpu::interface::RmsNormParams;
use crate::backend::gpu::{Plan, View, for_each_geometry};
use crate::layout::Rows;

pub(super) fn plan(out: View<'_>, x: View<'_>, weight: View<'_>, eps: f32) -> Result<Plan> {
    let (mut plan, row) = (Plan::default(), Rows::new(weight.layout));
    let (weight_start, weight_stride) = (row.offset(0) as u64, row.stride as u64);
    for_each_geometry(out.layout, x.layout, |rows, grid| {
        let params = RmsNormParams { rows, weight_start, weight_stride, eps, unused: 0 };
        let variant = format_args!("{:?}_{:?}", x.dtype, weight.dtype);
        plan.launch(variant, grid, params, [Output(0), Input(0), Input(1)])
    })?;
    Ok(plan)
}
