//! The probabilities that a request's next token would be drawn with.
//!
//! A token's probability is its weight over the mass of the tokens that the filters keep. Both are
//! integers, and each is rounded to f32 before the division, so all back ends agree.

use std::cell::Cell;

use candle_core::{DType, Error, Result, Shape, Tensor};

use super::{NextTokens, Request, cpu, gpu};
use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, Destination, One, Operator, operands};
use crate::ops::random_sample::NO_TOKEN;

/// Returns the probabilities, in the shape of `logits`, and the last token that the filters keep.
/// If the row fails, a failure code takes that token's place, as in
/// [`next_tokens`](super::next_tokens).
///
/// # Safety
/// `logits` is one row of floats, and the request stays within it as the fields of [`Request`]
/// require. The request has one node, whose random number is 1, and wants no log-probabilities.
pub(crate) unsafe fn distribution(request: &Request<'_>, logits: &Tensor) -> Result<(Tensor, u32)> {
    let call = NextTokens::new(std::slice::from_ref(request));
    let operator = Distribution { call, token: Cell::new(NO_TOKEN) };
    let token = match backend::runs_on_host(logits.device()) {
        true => None,
        false => Some(Tensor::zeros(1, DType::U32, logits.device())?),
    };
    let outputs = Outputs {
        probabilities: Destination::Result,
        token: token.as_ref().map(Destination::Existing),
    };
    // SAFETY: the caller guarantees one row of floats that holds the request's vocabulary, so the
    // result is not empty. Only a GPU has `token`, which was just made on it, so it overlaps nothing
    // and no other code can reach it.
    let probabilities = unsafe { backend::allocate_and_write(&operator, outputs, logits) }?;
    match token {
        Some(token) => Ok((probabilities, backend::read_back(&token)?[0])),
        None => Ok((probabilities, operator.token.get())),
    }
}

operands! {
    struct Outputs<T> {
        probabilities: T,
        /// On a GPU, one `u32` for the token.
        token: Option<T>,
    }
}

/// A checked call. Its input is the logits.
struct Distribution<'a> {
    call: NextTokens<'a>,
    /// The token that the CPU kernel found. A GPU writes it to `Outputs::token` instead.
    token: Cell<u32>,
}

// SAFETY: the request's vocabulary and mask fit the row of logits, and the result is as wide as
// that row, so the kernels stay inside both.
unsafe impl Operator for Distribution<'_> {
    type Outputs = Outputs;
    type Inputs = One;

    fn name(&self) -> &'static str {
        "Sampler::probabilities"
    }

    unsafe fn cpu(&self, outputs: Outputs<Output<'_>>, logits: Input<'_>) -> Result<()> {
        let request = &self.call.requests[0];
        self.token.set(cpu::distribution(request, &outputs.probabilities.as_new()?, &logits)?);
        Ok(())
    }

    fn gpu(&self, plan: &mut Plan, outputs: Outputs<View<'_>>, logits: View<'_>) -> Result<()> {
        let token =
            outputs.token.ok_or_else(|| Error::msg("distribution: no room for the token"))?;
        gpu::plan_distribution(plan, &self.call, outputs.probabilities.buffer, token.buffer, logits)
    }
}

// SAFETY: the CPU kernel zeroes the result first, and a GPU stores every element, even for a row
// that fails.
unsafe impl Allocating for Distribution<'_> {
    fn result(&self, logits: &&Tensor) -> (Shape, DType) {
        (logits.shape().clone(), DType::F32)
    }
}
