//! `x Wᵀ + b` on the CPU. A GPU has its vendor's matrix product.

mod cpu;

use candle_core::{DType, Error, Result, Shape, Tensor};

use crate::backend::cpu::{Input, Output, fits_in_memory};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, Operator};
use crate::error::Check;

const CHECK: Check = Check("Linear::forward");

/// Checks the shape of `x` against a weight's.
pub(super) fn check_input(check: Check, x: &Tensor, [outputs, inputs]: [usize; 2]) -> Result<()> {
    let Some(leading) = x.dims().strip_suffix(&[inputs]) else {
        return Err(check.wrong_shape("x", x, format_args!("[.., {inputs}]")));
    };
    check.element_count("x", x)?;
    let results =
        leading.iter().try_fold(outputs.max(1), |count, &dim| count.checked_mul(dim.max(1)));
    if results.is_none_or(|count| count > isize::MAX as usize) {
        return Err(check.wrong_shape("x", x, format_args!("at most {} results", isize::MAX)));
    }
    Ok(())
}

/// Checks a call on any device. F64 passes, which only candle's product takes.
fn check(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    let &[outputs, inputs] = weight.dims() else {
        return Err(CHECK.wrong_shape("weight", weight, "[outputs, inputs]"));
    };
    CHECK.element_count("weight", weight)?;
    check_input(CHECK, x, [outputs, inputs])?;
    let tensors = [("x", x), ("weight", weight)].into_iter().chain(bias.map(|bias| ("bias", bias)));
    for (name, tensor) in tensors.filter(|(_, tensor)| tensor.dtype() != DType::F64) {
        CHECK.float(name, tensor.dtype())?;
    }
    CHECK.same_device("weight", weight, x)?;
    bias.map_or(Ok(()), |bias| {
        CHECK.shape("bias", bias, &[outputs])?;
        CHECK.same_device("bias", bias, x)
    })
}

/// [`check`], which also refuses host tensors on which candle's matrix product would panic or abort.
pub(crate) fn check_for_candle(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    check(x, weight, bias)?;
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

/// The product by the CPU kernels.
pub(crate) fn linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    round_activations: bool,
) -> Result<Tensor> {
    check(x, weight, bias)?;
    CHECK.float("x", x.dtype())?;
    CHECK.float("weight", weight.dtype())?;
    let rounds = round_activations && x.dtype() == DType::F32 && weight.dtype() == DType::BF16;
    let operator = Linear { outputs: weight.dims()[0], rounds };
    match bias {
        // SAFETY: the checks have passed.
        None => unsafe { backend::allocate(&operator, [x, weight]) },
        Some(bias) => {
            CHECK.float("bias", bias.dtype())?;
            // SAFETY: the checks have passed.
            unsafe { backend::allocate(&operator, [x, weight, bias]) }
        }
    }
}

/// Inputs: `x`, the weight and any bias. The first two have no elements if there are no inputs.
struct Linear {
    outputs: usize,
    /// Whether `x` is rounded to bf16.
    rounds: bool,
}

// SAFETY: it makes no plan.
unsafe impl Operator for Linear {
    fn name(&self) -> &'static str {
        "linear"
    }

    unsafe fn cpu(&self, outputs: &[Output<'_>], inputs: &[Input<'_>]) -> Result<()> {
        cpu::run(&outputs[0].as_new()?, &inputs[0], &inputs[1], inputs.get(2), self.rounds)
    }

    fn gpu(&self, _: &mut Plan, _: &[View<'_>], _: &[View<'_>]) -> Result<()> {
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
