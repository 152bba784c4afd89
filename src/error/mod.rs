//! What a failed call says: the checks that operators share, the refusals that they make, and how
//! this crate's error types travel inside candle's.

mod carrier;
mod check;
mod refusal;

pub(crate) use self::carrier::{Carried, carry, find};
pub(crate) use self::check::Check;
pub use self::refusal::Refusal;
