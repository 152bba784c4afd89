//! The launch of `kernels/gated.h`.

use candle_core::Result;

use super::Gated;
use crate::backend::gpu::Buffer::{Input, Output};
use crate::backend::gpu::interface::{GatedParams, PACK};
use crate::backend::gpu::{Plan, View, for_each_geometry};

const THREADS: usize = 128;

pub(super) fn plan(gated: Gated, out: View<'_>, gate: View<'_>, up: View<'_>) -> Result<Plan> {
    let (mut plan, Gated { linear, cubic, .. }) = (Plan::default(), gated);
    for_each_geometry([out.layout, gate.layout, up.layout], |rows, _| {
        let packs = rows.count as usize * (rows.len as usize).div_ceil(PACK);
        let (variant, grid) =
            (format_args!("{:?}", gate.dtype), (packs.div_ceil(THREADS), THREADS));
        plan.launch(
            variant,
            grid,
            GatedParams { rows, linear, cubic },
            [Output(0), Input(0), Input(1)],
        )
    })?;
    Ok(plan)
}
