//! The linear layer, `x Wᵀ + b`: its checks for every device, and its operator for the CPU. On a
//! GPU the layer uses the vendor's matrix product instead.

mod cpu;

use candle_core::{DType, Error, Result, Shape, Tensor};

use crate::backend::cpu::{Input, Output, fits_in_memory};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, One, Operator, operands};
use crate::error::Check;

const CHECK: Check = Check("Linear::forward");

/// Checks that `x` fits a weight of shape `[outputs, inputs]`, and that the number of results does
/// not overflow.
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

/// Checks a call on any device. It lets F64 pass, although only candle's product supports it.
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

/// Checks a call that goes to candle's matrix product. Beyond [`check`], it refuses host tensors on
/// which that product would panic or abort.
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

/// Computes `x Wᵀ + b` with this crate's CPU kernels. With `round_activations`, an F32 `x` is first
/// rounded to bf16 if the weight is BF16.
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
    bias.map_or(Ok(()), |bias| CHECK.float("bias", bias.dtype()))?;
    // SAFETY: the checks above found float tensors on one device, with matching shapes.
    unsafe { backend::allocate(&operator, Inputs { x, weight, bias }) }
}

operands! {
    /// `x` and the weight may be empty even though the result is not, when the layer has zero input
    /// features.
    struct Inputs<T> {
        x: T,
        weight: T,
        bias: Option<T>,
    }
}

struct Linear {
    outputs: usize,
    /// Whether `x` is rounded to bf16.
    rounds: bool,
}

// SAFETY: `gpu` always fails, so there is no plan that a GPU could run.
unsafe impl Operator for Linear {
    type Outputs = One;
    type Inputs = Inputs;

    fn name(&self) -> &'static str {
        "linear"
    }

    unsafe fn cpu(&self, out: Output<'_>, inputs: Inputs<Input<'_>>) -> Result<()> {
        let Inputs { x, weight, bias } = &inputs;
        cpu::run(&out.as_new()?, x, weight, bias.as_ref(), self.rounds)
    }

    fn gpu(&self, _: &mut Plan, _: View<'_>, _: Inputs<View<'_>>) -> Result<()> {
        Err(Error::msg("linear: the tensors are on a GPU, expected the CPU"))
    }
}

// SAFETY: the panels cover all rows of the output, and each panel's claims cover all columns. Each
// claim stores all of its results, and nothing loads from the output.
unsafe impl Allocating for Linear {
    fn result(&self, Inputs { x, .. }: &Inputs<&Tensor>) -> (Shape, DType) {
        ([&x.dims()[..x.rank() - 1], &[self.outputs]].concat().into(), x.dtype())
    }
}
