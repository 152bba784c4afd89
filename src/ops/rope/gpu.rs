//! Plans the launch of `kernels/rope.h`.
//!
//! Each thread takes one *piece* of a head's row: a pack of pairs that it rotates, or a pack of the
//! remaining elements, which it copies.

use candle_core::Result;

use super::{Inputs, Rotate};
use crate::backend::gpu::interface::{PACK, RopeBuffers, RopeParams, Rotation};
use crate::backend::gpu::{Buffer, Grid, Plan, RowSets, View, kernel};

const THREADS: usize = 128;

/// Describes a rotation to a kernel. `positions_at` is the offset of the positions, in `u32`s, in
/// the step table or upload table that holds them.
pub(in crate::ops) fn rotation(
    [cos, sin]: [View<'_>; 2],
    interleaved: bool,
    head_dim: usize,
    positions_at: u64,
) -> Rotation {
    let pairs = cos.layout.dims()[1];
    Rotation {
        head_dim: head_dim as u64,
        pairs: pairs as u64,
        pieces: (pairs.div_ceil(PACK) + (head_dim - 2 * pairs).div_ceil(PACK)) as u64,
        interleaved: interleaved.into(),
        cos_start: cos.layout.start_offset() as u64,
        sin_start: sin.layout.start_offset() as u64,
        positions_at,
    }
}

pub(super) fn plan(
    plan: &mut Plan,
    rotate: &Rotate<'_>,
    out: View<'_>,
    inputs: Inputs<View<'_>>,
) -> Result<()> {
    let Inputs { x, cos, sin, step_table } = inputs;
    let (_, heads, head_dim) = x.layout.shape().dims3()?;
    // Without a step table, the positions are uploaded. The upload's offset counts 64-bit words,
    // and the kernel counts `u32`s.
    let (table, positions_at) = match step_table.zip(rotate.positions_at) {
        Some((table, at)) => (table.buffer, at.into()),
        None => (Buffer::Table, 2 * plan.upload_pairs(rotate.positions)),
    };
    let rotation = rotation([cos, sin], rotate.interleaved, head_dim, positions_at);
    let kernel = kernel!("rope_" {x.format()?});
    let buffers = RopeBuffers {
        out: out.buffer,
        x: x.buffer,
        cos_table: cos.buffer,
        sin_table: sin.buffer,
        table,
    };
    // `x` has only two dimensions before its rows, so this is always a single launch.
    RowSets::new([out.layout, x.layout, x.layout], PACK).strided().try_for_each(|rows| {
        let grid = Grid::covering((rows.count * rotation.pieces) as usize, THREADS);
        let params = RopeParams { rows, rotation, heads: heads as u64 };
        plan.launch(kernel, grid, params, buffers)
    })
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Layout};

    use super::*;
    use crate::backend::gpu::Buffer::{Input, NewOutput};
    use crate::backend::gpu::testing::{assert_launches, view};

    #[test]
    fn every_target_has_one_kernel() {
        let (heads, angles) = (Layout::contiguous((2, 4, 64)), Layout::contiguous((9, 32)));
        let table = |index| view(Input(index), DType::F32, &angles);
        let inputs = Inputs {
            x: view(Input(0), DType::F16, &heads),
            cos: table(1),
            sin: table(2),
            step_table: None,
        };
        let out = view(NewOutput(0), DType::F16, &heads);
        let rotate = Rotate { interleaved: false, positions: &[3, 8], positions_at: None };
        assert_launches(&["rope_F16"], false, |made| plan(made, &rotate, out, inputs));
    }
}
