//! Plans the launch of `kernels/gated.h`.
//!
//! Each thread takes 16 bytes of dense rows, or one pack of strided rows, so that even a single row
//! spreads over many blocks.

use candle_core::{DType, Result};

use super::Inputs;
use crate::backend::gpu::interface::{
    DenseGatedParams, DenseGeometry, GatedBuffers, GatedParams, PACK, Sigmoid,
};
use crate::backend::gpu::{Grid, Plan, RowSets, View, kernel};

const THREADS: usize = 128;

enum Form {
    /// The rows of all three views are evenly spaced and made of aligned packs.
    Dense(DenseGeometry),
    /// The fallback, which takes any strides.
    Strided,
}

fn choose(rows: &RowSets<'_>, dtype: DType) -> Form {
    rows.dense(dtype).map_or(Form::Strided, Form::Dense)
}

pub(super) fn plan(
    plan: &mut Plan,
    sigmoid: Sigmoid,
    out: View<'_>,
    inputs: Inputs<View<'_>>,
) -> Result<()> {
    let Inputs { gate, up } = inputs;
    let sets = RowSets::new([out.layout, gate.layout, up.layout], PACK);
    let format = gate.format()?;
    let buffers = GatedBuffers { out: out.buffer, gate: gate.buffer, up: up.buffer };
    match choose(&sets, gate.dtype) {
        Form::Dense(rows) => {
            let bytes = rows.count as usize * rows.len as usize * gate.dtype.size_in_bytes();
            let grid = Grid::covering(bytes / 16, THREADS);
            let params = DenseGatedParams { rows, sigmoid };
            plan.launch(kernel!("dense_gated_" {format}), grid, params, buffers)
        }
        Form::Strided => sets.strided().try_for_each(|rows| {
            let packs = rows.count as usize * (rows.len as usize).div_ceil(PACK);
            let params = GatedParams { rows, sigmoid };
            plan.launch(kernel!("gated_" {format}), Grid::covering(packs, THREADS), params, buffers)
        }),
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Layout;

    use super::*;
    use crate::backend::gpu::Buffer::{Input, NewOutput};
    use crate::backend::gpu::testing::{assert_launches, view};

    #[test]
    fn aligned_halves_of_a_fused_projection_are_dense() -> Result<()> {
        for (inner, name) in [(14_336, "dense_gated_F16"), (14_340, "gated_F16")] {
            let (out, fused) = (Layout::contiguous((5, inner)), Layout::contiguous((5, 2 * inner)));
            let (gate, up) = (fused.narrow(1, 0, inner)?, fused.narrow(1, inner, inner)?);
            let out = view(NewOutput(0), DType::F16, &out);
            let inputs = Inputs {
                gate: view(Input(0), DType::F16, &gate),
                up: view(Input(1), DType::F16, &up),
            };
            assert_launches(&[name], inner == 14_336, |made| {
                plan(made, Sigmoid::default(), out, inputs)
            });
        }
        Ok(())
    }
}
