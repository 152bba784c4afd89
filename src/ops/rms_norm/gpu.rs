//! Plans the launch of `kernels/rms_norm.h`, in which a team of threads takes each row.

use candle_core::Result;

use crate::backend::gpu::interface::{
    DenseGeometry, DenseRmsNormParams, HELD, RmsNormBuffers, RmsNormParams,
};
use crate::backend::gpu::{Plan, RowSets, View, is_dense_row, kernel};
use crate::layout::Rows;

/// The number of elements that each thread should get. It is small enough for even a lone row to
/// keep many loads in flight, and is half of what a thread's registers can hold.
const ELEMENTS_PER_THREAD: usize = 16;

pub(super) struct Call<'a> {
    /// The normalised rows. With a residual, the sums follow these rows in the same buffer.
    pub(super) out: View<'a>,
    pub(super) x: View<'a>,
    pub(super) residual: Option<View<'a>>,
    pub(super) weight: View<'a>,
    pub(super) eps: f32,
}

enum Form {
    /// The rows are evenly spaced and made of aligned packs, and each thread holds up to
    /// [`ELEMENTS_PER_THREAD`] elements.
    Dense(DenseGeometry),
    /// The rows are as for `Dense`, but each thread holds up to [`HELD`] elements, which takes more
    /// registers.
    DenseAndLong(DenseGeometry),
    /// The fallback, which takes any strides and any length.
    Strided,
}

fn choose(rows: &RowSets<'_>, call: &Call<'_>) -> Form {
    let has_dense_weight = is_dense_row(&Rows::new(call.weight.layout), call.weight.dtype);
    match rows.dense(call.x.dtype).filter(|_| has_dense_weight) {
        Some(dense) if rows.elements_per_thread() <= ELEMENTS_PER_THREAD => Form::Dense(dense),
        Some(dense) if rows.elements_per_thread() <= HELD => Form::DenseAndLong(dense),
        _ => Form::Strided,
    }
}

pub(super) fn plan(plan: &mut Plan, call: &Call<'_>) -> Result<()> {
    let &Call { out, x, residual, weight, eps } = call;
    // Without a residual, `x` fills the kernel's argument for it.
    let residual_or_x = residual.unwrap_or(x);
    let sets = RowSets::new([out.layout, x.layout, residual_or_x.layout], ELEMENTS_PER_THREAD);
    let buffers = RmsNormBuffers {
        out: out.buffer,
        x: x.buffer,
        residual: residual_or_x.buffer,
        weight: weight.buffer,
    };
    let (format, weight_format) = (x.format()?, weight.format()?);
    let weight_start = weight.layout.start_offset() as u64;
    let to_sum = out.layout.shape().elem_count() as u64;

    macro_rules! kernel_of {
        ($module:literal $($suffix:literal)?) => {
            match residual {
                Some(_) => kernel!($module "_add_" {format} "_" {weight_format} $($suffix)?),
                None => kernel!($module "_" {format} "_" {weight_format} $($suffix)?),
            }
        };
    }
    let (kernel, rows) = match choose(&sets, call) {
        Form::Dense(rows) => (kernel_of!("dense_rms_norm" "_16"), rows),
        Form::DenseAndLong(rows) => (kernel_of!("dense_rms_norm" "_32"), rows),
        Form::Strided => {
            let weight_stride = Rows::new(weight.layout).stride as u64;
            return sets.strided().try_for_each(|rows| {
                let params =
                    RmsNormParams { rows, weight_start, weight_stride, to_sum, eps, unused: 0 };
                plan.launch(
                    kernel_of!("rms_norm"),
                    sets.teams(rows.count as usize),
                    params,
                    buffers,
                )
            });
        }
    };
    let params = DenseRmsNormParams { rows, weight_start, to_sum, eps, unused: 0 };
    plan.launch(kernel, sets.teams(rows.count as usize), params, buffers)
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Layout};

    use super::*;
    use crate::backend::gpu::Buffer::{Input, NewOutput};
    use crate::backend::gpu::testing::{assert_launches, view};

    #[test]
    fn aligned_rows_that_fit_the_registers_are_dense() -> Result<()> {
        let rows = |columns| Layout::contiguous((3, 5, columns));
        for (x, weight_start, adds, name) in [
            (rows(4096), 0, false, "dense_rms_norm_BF16_F32_16"),
            (rows(8192), 4, true, "dense_rms_norm_add_BF16_F32_16"),
            (rows(8200), 0, false, "dense_rms_norm_BF16_F32_32"),
            (rows(256).narrow(2, 128, 128)?, 0, false, "dense_rms_norm_BF16_F32_16"),
            (rows(16_392), 0, true, "rms_norm_add_BF16_F32"),
            (rows(4096), 2, false, "rms_norm_BF16_F32"),
            (rows(4100), 0, false, "rms_norm_BF16_F32"),
            (rows(128).narrow(1, 0, 4)?, 0, false, "rms_norm_BF16_F32"),
            (rows(8).transpose(0, 2)?, 0, false, "rms_norm_BF16_F32"),
        ] {
            let out = Layout::contiguous(x.shape());
            let weight = Layout::contiguous_with_offset(x.dims()[2], weight_start);
            let call = Call {
                out: view(NewOutput(0), DType::BF16, &out),
                x: view(Input(0), DType::BF16, &x),
                residual: adds.then(|| view(Input(1), DType::BF16, &x)),
                weight: view(Input(2), DType::F32, &weight),
                eps: 1e-5,
            };
            assert_launches(&[name], name.starts_with("dense"), |made| plan(made, &call));
        }
        Ok(())
    }
}
