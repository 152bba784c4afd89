//! Puts a typed error inside candle's error, and finds it there again.
//!
//! The carrier travels as an `Error::Io`. Apart from `Error::Cuda`, that is candle's only variant
//! which keeps both the type and the exact message of what it holds.

use std::error::Error as StdError;
use std::{fmt, io};

use candle_core::Error;

/// An error type of this crate that can become a candle error.
pub(crate) trait Carried: StdError + Send + Sync + 'static {
    /// The error whose message this one repeats, if any. It is not the `source`, because a report
    /// of the whole chain would then print the message twice.
    fn inner(&self) -> Option<&Error> {
        None
    }
}

#[derive(Debug)]
struct Carrier(Box<dyn Carried>);

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl StdError for Carrier {}

/// A candle error that has the message of `error`, and in which [`find`] finds it.
pub(crate) fn carry(error: impl Carried) -> Error {
    Error::Io(io::Error::other(Carrier(Box::new(error))))
}

/// The outermost error of type `T` within `error`, whatever context has been added since.
pub(crate) fn find<T: StdError + 'static>(error: &Error) -> Option<&T> {
    find_within(error)
}

fn find_within<'a, T: StdError + 'static>(error: &'a (dyn StdError + 'static)) -> Option<&'a T> {
    if let Some(found) = error.downcast_ref() {
        return Some(found);
    }
    if let Some(Carrier(carried)) = error.downcast_ref() {
        return find_within(&**carried).or_else(|| find(carried.inner()?));
    }
    // candle's wrappers do not give what they wrap as their `source`.
    match error.downcast_ref() {
        Some(
            Error::Context { inner, .. }
            | Error::WithPath { inner, .. }
            | Error::WithBacktrace { inner, .. },
        ) => find(inner),
        Some(Error::WrappedContext { wrapped, .. }) => find_within(&**wrapped),
        Some(Error::Io(error)) => find_within(error.get_ref()?),
        _ => find_within(error.source()?),
    }
}
