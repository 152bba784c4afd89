//! Models against candle-transformers', and the program on a tiny model in a folder.

mod gguf;
mod logits;
mod ported;
mod program;
mod stops;
