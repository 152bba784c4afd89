//! The model against candle-transformers' Llama, and the program on a tiny model in a folder.

mod logits;
mod program;
mod tiny;
