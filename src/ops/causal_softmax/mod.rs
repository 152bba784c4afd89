//! Softmax under a causal mask.

mod cpu;
mod gpu;

use candle_core::{DType, Result, Shape, Tensor};

use super::apart::apart_or_same;
use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, One, Operator};
use crate::error::Check;

/// Softmax over the last dimension of `[.., R, C]`, in which row `i` sees columns `j <= C - R + i`.
///
/// These are attention scores of the last `R` of `C` tokens. Hidden columns are never read, and
/// become exactly 0. A row whose visible values are all `-inf` becomes zeros, and a visible NaN or
/// `+inf` makes the visible part of that row NaN. `x` is any view in F32, F16 or BF16; the result is
/// computed in f32 and rounded once.
///
/// # Errors
/// If `x` has another dtype, fewer than two dimensions, or more rows than columns.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// let scores = Tensor::new(&[[3f32, 9.], [5., 5.]], &Device::Cpu)?;
/// let weights = candle_decode::causal_softmax(&scores)?;
/// assert_eq!(weights.to_vec2::<f32>()?, [[1., 0.], [0.5, 0.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn causal_softmax(x: &Tensor) -> Result<Tensor> {
    check(Check("causal_softmax"), x)?;
    // SAFETY: `check` has shown that `x` holds floats, and has no more rows than columns.
    unsafe { backend::allocate(&CausalSoftmax, x) }
}

/// [`causal_softmax`] into `out`, a view with `x`'s shape and dtype. `out` may be `x`.
///
/// `x` counts as detached: no gradient flows to it.
///
/// # Errors
/// As [`causal_softmax`], and if `out` tracks gradients or repeats an element. Nothing is written
/// then.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// let scores = Tensor::new(&[[3f32, 9.], [5., 5.]], &Device::Cpu)?;
/// candle_decode::causal_softmax_into(&scores, &scores)?;
/// assert_eq!(scores.to_vec2::<f32>()?, [[1., 0.], [0.5, 0.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn causal_softmax_into(out: &Tensor, x: &Tensor) -> Result<()> {
    const CHECK: Check = Check("causal_softmax_into");
    let elements = check(CHECK, x)?;
    CHECK.output_like(out, x)?;
    if elements == 0 {
        return Ok(());
    }
    let x = apart_or_same(x, out)?;
    // SAFETY: `x` has passed `check` and is not empty, and `out` is writable and like `x`. After
    // `apart_or_same`, `x` either is `out` or does not overlap it.
    unsafe { backend::write(&CausalSoftmax, out, &*x) }
}

/// Checks the shape and dtype of `x`, and returns its number of elements.
fn check(check: Check, x: &Tensor) -> Result<usize> {
    if !matches!(x.dims(), [.., rows, columns] if rows <= columns) {
        return Err(check.wrong_shape("x", x, "[.., rows, columns] with rows <= columns"));
    }
    check.float("x", x.dtype())?;
    check.element_count("x", x)
}

/// The softmax operator. Its only input is the scores, which may also be the output.
struct CausalSoftmax;

// SAFETY: the kernels take all sizes and strides from the two views. A thread writes only elements
// that it alone reads, so the views may be the same.
unsafe impl Operator for CausalSoftmax {
    type Outputs = One;
    type Inputs = One;

    fn name(&self) -> &'static str {
        "causal_softmax"
    }

    unsafe fn cpu(&self, out: Output<'_>, x: Input<'_>) -> Result<()> {
        cpu::run(&out, &x)
    }

    fn gpu(&self, plan: &mut Plan, out: View<'_>, x: View<'_>) -> Result<()> {
        gpu::plan(plan, out, x)
    }
}

// SAFETY: the kernel stores the visible columns of every row and zeroes the rest. It loads only
// from its input.
unsafe impl Allocating for CausalSoftmax {
    fn result(&self, x: &&Tensor) -> (Shape, DType) {
        backend::result_like(x)
    }
}
