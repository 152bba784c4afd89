//! Models on this crate's layers, against candle-transformers' originals.

#[path = "../../models/examples/common/mod.rs"]
#[allow(dead_code, reason = "the programs use the rest")]
mod common;
mod logits;
mod ported;
