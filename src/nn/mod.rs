//! Layers that replace candle-nn's, with the same signatures.

mod rms_norm;

pub use rms_norm::{RmsNorm, rms_norm};
