//! Models on this crate's layers, against candle-transformers' originals.

mod logits;
mod ported;
