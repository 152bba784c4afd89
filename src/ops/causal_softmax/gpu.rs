//! Plans the launch of `kernels/causal_softmax.h`, in which a team of threads takes each row.

use candle_core::{D, DType, Result};

use crate::backend::gpu::interface::{
    CausalSoftmaxBuffers, CausalSoftmaxParams, DenseCausalSoftmaxParams, DenseGeometry, HELD,
};
use crate::backend::gpu::{Plan, RowSets, View, kernel};

enum Form {
    /// The rows are evenly spaced, are made of aligned packs, and fit their team's registers.
    Dense(DenseGeometry),
    /// The fallback, which takes any strides and any length.
    Strided,
}

fn choose(rows: &RowSets<'_>, dtype: DType) -> Form {
    match rows.dense(dtype) {
        Some(geometry) if rows.elements_per_thread() <= HELD => Form::Dense(geometry),
        _ => Form::Strided,
    }
}

pub(super) fn plan(plan: &mut Plan, out: View<'_>, x: View<'_>) -> Result<()> {
    // About half of a thread's elements are masked out, so each thread is given as many as its
    // registers can hold.
    let sets = RowSets::new([out.layout, x.layout, x.layout], HELD);
    let rows_per_matrix = x.layout.dim(D::Minus2)?;
    let format = x.format()?;
    let buffers = CausalSoftmaxBuffers { out: out.buffer, x: x.buffer };
    match choose(&sets, x.dtype) {
        Form::Dense(rows) => {
            let rows_per_matrix = rows_per_matrix as u32;
            let params = DenseCausalSoftmaxParams { rows, rows_per_matrix, unused: 0 };
            let grid = sets.teams(rows.count as usize);
            plan.launch(kernel!("dense_causal_softmax_" {format}), grid, params, buffers)
        }
        Form::Strided => sets.strided().try_for_each(|rows| {
            let params = CausalSoftmaxParams { rows, rows_per_matrix: rows_per_matrix as u64 };
            let grid = sets.teams(rows.count as usize);
            plan.launch(kernel!("causal_softmax_" {format}), grid, params, buffers)
        }),
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Layout;

    use super::*;
    use crate::backend::gpu::Buffer::{AliasedOutput, Input};
    use crate::backend::gpu::testing::{assert_launches, view};

    #[test]
    fn aligned_rows_that_fit_the_registers_are_dense() -> Result<()> {
        let scores = |columns| Layout::contiguous((32, 8, columns));
        for (layout, name) in [
            (scores(2048), "dense_causal_softmax_BF16"),
            (scores(16_384), "dense_causal_softmax_BF16"),
            (scores(16_392), "causal_softmax_BF16"),
            (scores(2047), "causal_softmax_BF16"),
            (scores(2056).narrow(2, 4, 2048)?, "causal_softmax_BF16"),
        ] {
            let [out, x] = [AliasedOutput(0), Input(0)].map(|at| view(at, DType::BF16, &layout));
            assert_launches(&[name], name.starts_with("dense"), |made| plan(made, out, x));
        }
        Ok(())
    }
}
