//! Why a request was refused.

use std::fmt;

use crate::error::{Carried, carry, find};

/// Why [`Scheduler::submit`](super::Scheduler::submit) refused a request. The scheduler is unchanged.
///
/// Only [`SubmitError::QueueFull`] is worth another try. `?` converts this into candle's error, in which
/// [`SubmitError::of`] finds it again.
#[derive(Debug)]
#[non_exhaustive]
pub enum SubmitError {
    /// Too many requests are waiting.
    #[non_exhaustive]
    QueueFull {
        /// The scheduler's [`max_waiting`](super::SchedulerConfig::max_waiting).
        limit: usize,
    },
    /// The request could not end within the context or the cache, even alone.
    #[non_exhaustive]
    TooLong {
        /// The tokens that it would feed: its prompt, and all of its `max_tokens` but the last.
        tokens: usize,
        /// The scheduler's [`max_length`](super::Scheduler::max_length).
        limit: usize,
    },
    /// The request has more answers than may [run at once](super::SchedulerConfig::max_running).
    #[non_exhaustive]
    TooManyAnswers {
        /// The answers that it asks for.
        answers: usize,
        /// The most answers that a request can have.
        limit: usize,
    },
    /// A value of the request is out of range. The error holds a [`Refusal`](crate::Refusal) that names it.
    Invalid(candle_core::Error),
}

impl SubmitError {
    /// The scheduler's error within `error`, under any context that has been added.
    pub fn of(error: &candle_core::Error) -> Option<&Self> {
        find(error)
    }
}

impl fmt::Display for SubmitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::QueueFull { limit } => {
                write!(f, "Scheduler::submit: the queue is full, with `max_waiting` at {limit}")
            }
            Self::TooLong { tokens, limit } => write!(
                f,
                "Scheduler::submit: `prompt` and `max_tokens` need {tokens} tokens, \
                 expected at most the {limit} that the context and the cache hold"
            ),
            Self::TooManyAnswers { answers, limit } => write!(
                f,
                "Scheduler::submit: `answers` is {answers}, expected at most the {limit} that may run at once"
            ),
            Self::Invalid(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for SubmitError {}

impl Carried for SubmitError {
    fn inner(&self) -> Option<&candle_core::Error> {
        match self {
            Self::Invalid(error) => Some(error),
            _ => None,
        }
    }
}

impl From<SubmitError> for candle_core::Error {
    fn from(error: SubmitError) -> Self {
        carry(error)
    }
}
