//! Weights in ggml's formats, and the GGUF files that hold them. `docs/quantized.md` is the manual.
//!
//! A [`Weight`] is a format, a shape and bytes: from memory, from a candle `QTensor`, or from a [`Gguf`].
//! [`QuantizedLinear::from_weight`](crate::nn::QuantizedLinear::from_weight) makes a layer of it.

pub(crate) mod format;
pub(crate) mod ggml;
mod gguf;
mod grids;
mod weight;

pub use self::format::Format;
pub use self::gguf::{Gguf, GgufError, Metadata, MetadataValue};
pub use self::weight::Weight;
