//! Draws one token from each row of logits.
//!
//! This file checks the arguments and turns each row's settings into a `Selection`. `selection.rs`
//! defines the arithmetic that all back ends follow. `next_tokens` draws with the same kernels.

pub(super) mod cpu;
pub(super) mod gpu;
pub(super) mod selection;

use candle_core::{DType, Result, Shape, Tensor};

pub(crate) use selection::{Fraction, Method, Rule, Selection};

use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, One, Operator};
use crate::error::Check;
use crate::layout::Rows;

/// What [`random_sample`] gives a row that holds a NaN, or nothing above `-inf`.
pub const NO_TOKEN: u32 = u32::MAX;

/// The largest vocabulary whose mass fits in a `u64`, given that a weight is at most 2⁴⁰.
pub(crate) const MAX_VOCABULARY: usize = (1 << 24) - 1;

/// How [`random_sample`] draws from one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    /// The random number, from 0 to 1.
    pub uniform: f32,
    /// The probability mass to draw from, from 0 to 1. 0 is greedy.
    pub top_p: f32,
    /// How many tokens to draw from. 0 and 1 are greedy, and more than the vocabulary is all of it.
    pub top_k: usize,
    /// Divides the logits. Finite, and 0 or more; 0 is greedy.
    pub temperature: f32,
}

/// Draws a token from each row, with the caller's random numbers.
///
/// Tokens rank by logit, and equal logits by lower index. With `cum` the cumulative probabilities in
/// that order, the result is the first token at which `cum` reaches
/// `uniform * min(cum[top_k - 1], top_p)`. [`Sampler`](crate::sampler::Sampler) has the different
/// rule of transformers and vLLM; the [module's page](crate::sampler) compares them.
///
/// `logits` is any view of `[V]` or `[B, V]` in F32, F16 or BF16, with one [`Draw`] per row. The
/// tokens are `[]` or `[B]` in U32, on the same device. A token at `-inf` is never drawn, and one at
/// `+inf` wins. A row with a NaN, or with nothing above `-inf`, gets [`NO_TOKEN`].
///
/// # Errors
/// If the shape or dtype does not fit, `V` is 0 or above 2²⁴ - 1, or a draw's field is out of range.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_decode::sampler::{Draw, random_sample};
///
/// let logits = Tensor::new(&[0.1f32, 0.4, 0.2, 0.3], &Device::Cpu)?.log()?;
/// let draw = Draw { uniform: 0.6, top_p: 0.75, top_k: 3, temperature: 1.0 };
/// assert_eq!(random_sample(&logits, &[draw])?.to_scalar::<u32>()?, 3);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn random_sample(logits: &Tensor, draws: &[Draw]) -> Result<Tensor> {
    const CHECK: Check = Check("random_sample");
    let vocabulary = check_logits(CHECK, logits, draws.len(), "draw")?;
    let selections = draws.iter().enumerate().map(|(row, draw)| {
        CHECK.fraction(format_args!("draws[{row}].uniform"), draw.uniform)?;
        CHECK.fraction(format_args!("draws[{row}].top_p"), draw.top_p)?;
        CHECK.non_negative(format_args!("draws[{row}].temperature"), draw.temperature)?;
        Ok(Selection::new(Rule::Clipped, draw.temperature, Fraction::new(draw.uniform))
            .top_k(draw.top_k.max(1), vocabulary)
            .top_p(draw.top_p))
    });
    let operator = RandomSample { selections: selections.collect::<Result<_>>()? };
    // SAFETY: `check_logits` has shown that the logits are floats with one row for each selection,
    // and that no row is empty.
    unsafe { backend::allocate(&operator, logits) }
}

/// Checks that `logits` has `rows` rows, one per `item`, and returns the size of the vocabulary.
pub(crate) fn check_logits(
    check: Check,
    logits: &Tensor,
    rows: usize,
    item: &str,
) -> Result<usize> {
    let vocabulary = match *logits.dims() {
        [vocabulary] if rows == 1 => vocabulary,
        [batch, vocabulary] if batch == rows => vocabulary,
        _ => {
            let expected = format_args!("[{rows}, vocabulary]: one row per {item}");
            return Err(check.wrong_shape("logits", logits, expected));
        }
    };
    if rows > 0 && !(1..=MAX_VOCABULARY).contains(&vocabulary) {
        let expected = format_args!("a vocabulary of 1 to {MAX_VOCABULARY} tokens");
        return Err(check.wrong_shape("logits", logits, expected));
    }
    check.float("logits", logits.dtype())?;
    Ok(vocabulary)
}

/// A checked call, with one selection for each row. Its only input is the logits.
struct RandomSample {
    selections: Vec<Selection>,
}

// SAFETY: the kernels take their rows from the layout of the logits' view. Each row has one
// selection to read, and one token to write in the output.
unsafe impl Operator for RandomSample {
    type Outputs = One;
    type Inputs = One;

    fn name(&self) -> &'static str {
        "random_sample"
    }

    unsafe fn cpu(&self, tokens: Output<'_>, logits: Input<'_>) -> Result<()> {
        cpu::run(&tokens.as_new()?, &logits, &self.selections)
    }

    fn gpu(&self, plan: &mut Plan, tokens: View<'_>, logits: View<'_>) -> Result<()> {
        let vocabulary = Rows::new(logits.layout).len;
        gpu::plan(plan, tokens.buffer, logits, vocabulary, &self.selections, NO_TOKEN)
    }
}

// SAFETY: the kernel stores one token for every row, and loads only from its input.
unsafe impl Allocating for RandomSample {
    fn result(&self, logits: &&Tensor) -> (Shape, DType) {
        (logits.dims()[..logits.rank() - 1].into(), DType::U32)
    }
}
