//! Why a row of logits gave no token. This file turns a device's failure code into an error, and
//! finds the cause in such an error again.

use candle_core::Error;

use super::NO_TOKEN;
use crate::error::{Check, Refusal};
use crate::ops::next_tokens::{BAD_PROBABILITIES, NAN_IN_ROW};

/// Why one request's row gave no token, for a program that treats the causes differently.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_decode::sampler::{RowFailure, Sampler, SamplingParams};
///
/// let mut sampler = Sampler::new(SamplingParams::default().banned_tokens([0]), 0)?;
/// let error = sampler.sample(&Tensor::new(&[1f32], &Device::Cpu)?).unwrap_err();
/// assert_eq!(RowFailure::of(&error), Some(RowFailure::NothingAllowed));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RowFailure {
    /// The logits hold a NaN, which is a fault of the model.
    NotANumber,
    /// Every token is masked, banned or at `-inf`, as at the end of a grammar.
    NothingAllowed,
    /// A row of the draft's probabilities is no distribution.
    BadProbabilities,
}

impl RowFailure {
    /// The cause of an error, as a [`Sampler`](super::Sampler) returned it or with context added. This is
    /// `None` for any other error, such as that of a mask which is too short.
    pub fn of(error: &Error) -> Option<Self> {
        Refusal::of(error)?.typed_cause().copied()
    }

    /// Returns the failure that `token` encodes, or `None` if it is a real token.
    pub(super) fn of_token(token: u32) -> Option<Self> {
        match token {
            NAN_IN_ROW => Some(Self::NotANumber),
            NO_TOKEN => Some(Self::NothingAllowed),
            BAD_PROBABILITIES => Some(Self::BadProbabilities),
            _ => None,
        }
    }

    /// Makes the error for this failure in `row` of the logits.
    pub(super) fn refusal(self, check: Check, row: usize) -> Error {
        let (argument, found, expected) = match self {
            Self::NotANumber => ("logits", "holds a NaN in", "a number for every token"),
            Self::NothingAllowed => (
                "logits",
                "holds only tokens that are -inf, masked or banned in",
                "a token that can be drawn",
            ),
            Self::BadProbabilities => (
                "probabilities",
                "is no distribution for a draft that follows the logits'",
                "values from 0 to 1, not all 0",
            ),
        };
        let found = format_args!("{found} row {row}");
        Refusal::new(check.0, argument, found, expected).with_cause(self).into()
    }
}
