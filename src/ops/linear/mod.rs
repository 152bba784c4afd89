//! `x Wᵀ + b` on the CPU. A GPU has its vendor's matrix product.

mod cpu;

use candle_core::{DType, Error, Result, Shape, Tensor};

use crate::backend::cpu::{Input, Output, fits_in_memory};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, Operator};
use crate::error::Check;

const CHECK: Check = Check("Linear::forward");

/// Checks the shapes and devices of a call on any device.
pub(crate) fn check(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    let &[outputs, inputs] = weight.dims() else {
        return Err(CHECK.wrong_shape("weight", weight, "[outputs, inputs]"));
    };
    let Some(leading) = x.dims().strip_suffix(&[inputs]) else {
        return Err(CHECK.wrong_shape("x", x, format_args!("[.., {inputs}]")));
    };
    CHECK.element_count("weight", weight)?;
    CHECK.element_count("x", x)?;
    let results =
        leading.iter().try_fold(outputs.max(1), |count, &dim| count.checked_mul(dim.max(1)));
    if results.is_none_or(|count| count > isize::MAX as usize) {
        return Err(CHECK.wrong_shape("x", x, format_args!("at most {} results", isize::MAX)));
    }
    CHECK.same_device("weight", weight, x)?;
    bias.map_or(Ok(()), |bias| {
        CHECK.shape("bias", bias, &[outputs])?;
        CHECK.same_device("bias", bias, x)
    })
}

/// Refuses host tensors on which candle's matrix product would panic or abort. They have passed [`check`].
pub(crate) fn check_for_candle(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    if !x.device().is_cpu() {
        return Ok(());
    }
    [x, weight].into_iter().chain(bias).try_for_each(backend::check_host_storage)?;
    let rows: usize = x.dims()[..x.rank() - 1].iter().product();
    if !fits_in_memory::<f64>(x.elem_count().max(rows * weight.dims()[0])) {
        return Err(CHECK.wrong_shape("x", x, "a copy and a result that fit in memory"));
    }
    Ok(())
}

/// The arguments have passed [`check`], and are on the CPU.
pub(crate) fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    CHECK.float("x", x.dtype())?;
    CHECK.float("weight", weight.dtype())?;
    let operator = Linear { outputs: weight.dims()[0] };
    match bias {
        None => backend::allocate(&operator, [x, weight]),
        Some(bias) => {
            CHECK.float("bias", bias.dtype())?;
            backend::allocate(&operator, [x, weight, bias])
        }
    }
}

/// Inputs: `x`, the weight and any bias. The first two have no elements if there are no inputs.
struct Linear {
    outputs: usize,
}

impl Operator for Linear {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn cpu(&self, outputs: &[Output<'_>], inputs: &[Input<'_>]) -> Result<()> {
        cpu::run(&outputs[0], &inputs[0], &inputs[1], inputs.get(2))
    }

    fn gpu(&self, _: &[View<'_>], _: &[View<'_>]) -> Result<Plan> {
        Err(Error::msg("linear: the tensors are on a GPU, expected the CPU"))
    }
}

// SAFETY: the panels cover the rows and the claims the columns, each claim stores all of its results,
// and nothing loads from the output.
unsafe impl Allocating for Linear {
    fn result(&self, x: &Shape, dtype: DType) -> (Shape, DType) {
        ([&x.dims()[..x.rank() - 1], &[self.outputs]].concat().into(), dtype)
    }
}
