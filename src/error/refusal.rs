//! The error for an argument that a call does not accept.

use std::any::Any;
use std::fmt::{self, Display};

use candle_core::Error;

use super::{Carried, carry, find};

/// An argument that a call did not accept. The call has changed nothing.
///
/// It reads as ``{operator}: `{argument}` {found}, expected {expected}``, and travels inside candle's
/// error. A server can tell by it whether the request was at fault, or the device.
///
/// ```
/// use candle_decode::Refusal;
/// use candle_decode::sampler::{Sampler, SamplingParams};
///
/// let error = Sampler::new(SamplingParams::default().top_p(1.5), 0).unwrap_err();
/// let refusal = Refusal::of(&error).unwrap();
/// assert_eq!((refusal.operator(), refusal.argument()), ("Sampler::new", "top_p"));
/// assert_eq!((refusal.found(), refusal.expected()), ("is 1.5", "a value from 0 to 1"));
/// ```
#[derive(Debug)]
pub struct Refusal {
    operator: &'static str,
    argument: String,
    found: String,
    expected: String,
    /// A value by which programs tell this kind of refusal from others, such as a `RowFailure`.
    cause: Option<Box<dyn Any + Send + Sync>>,
}

impl Refusal {
    /// The refusal within `error`, under any context, path or backtrace that candle has added. This
    /// is `None` for any other failure.
    pub fn of(error: &Error) -> Option<&Self> {
        find(error)
    }

    /// The call that refused, such as `KvCache::truncate`.
    pub fn operator(&self) -> &str {
        self.operator
    }

    /// The argument, or the part of it that is wrong, such as `prompt[3]`.
    pub fn argument(&self) -> &str {
        &self.argument
    }

    /// What the call found, as a phrase that follows the argument's name, such as `has shape [2, 3]`.
    pub fn found(&self) -> &str {
        &self.found
    }

    /// What the call would have accepted.
    pub fn expected(&self) -> &str {
        &self.expected
    }

    pub(crate) fn new(
        operator: &'static str,
        argument: impl Display,
        found: impl Display,
        expected: impl Display,
    ) -> Self {
        Self {
            operator,
            argument: argument.to_string(),
            found: found.to_string(),
            expected: expected.to_string(),
            cause: None,
        }
    }

    pub(crate) fn with_cause(self, cause: impl Any + Send + Sync) -> Self {
        Self { cause: Some(Box::new(cause)), ..self }
    }

    pub(crate) fn typed_cause<T: Any>(&self) -> Option<&T> {
        self.cause.as_ref()?.downcast_ref()
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operator, argument, found, expected, .. } = self;
        write!(f, "{operator}: `{argument}` {found}, expected {expected}")
    }
}

impl std::error::Error for Refusal {}

impl Carried for Refusal {}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        carry(refusal)
    }
}
