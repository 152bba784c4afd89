//! From an answer's tokens to its text, and the steps of tokenizers that several kinds of file share.

pub mod pipelines;
pub mod stops;
pub mod stream;
