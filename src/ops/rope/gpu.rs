//! The launch of `kernels/rope.h`.

use candle_core::Result;

use super::Rotate;
use crate::backend::gpu::Buffer::{Input, Output, Table};
use crate::backend::gpu::interface::{PACK, RopeParams};
use crate::backend::gpu::{Plan, View, for_each_geometry, in_words};

const THREADS: usize = 128;

pub(super) fn plan(rotate: &Rotate<'_>, out: View<'_>, inputs: &[View<'_>]) -> Result<Plan> {
    let (x, cos, sin) = (inputs[0], inputs[1].layout, inputs[2].layout);
    let ((_, heads, head_dim), pairs) = (x.layout.shape().dims3()?, cos.dims()[1]);
    let pieces = pairs.div_ceil(PACK) + (head_dim - 2 * pairs).div_ceil(PACK);
    let mut plan = Plan::default();
    let (table, positions_at) = match rotate.positions_at {
        Some(at) => (Input(3), at),
        None => (Table, 2 * plan.upload(in_words(rotate.positions))),
    };
    // Two leading dimensions always make one launch.
    for_each_geometry([out.layout, x.layout, x.layout], |rows, _| {
        let params = RopeParams {
            rows,
            heads: heads as u64,
            pairs: pairs as u64,
            pieces: pieces as u64,
            interleaved: rotate.interleaved.into(),
            cos_start: cos.start_offset() as u64,
            sin_start: sin.start_offset() as u64,
            positions_at,
        };
        let grid = ((rows.count as usize * pieces).div_ceil(THREADS), THREADS);
        let buffers = [Output(0), Input(0), Input(1), Input(2), table];
        plan.launch(format_args!("{:?}", x.dtype), grid, params, buffers)
    })?;
    Ok(plan)
}
