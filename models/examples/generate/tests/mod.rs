//! The program on tiny models, in folders and in GGUF files.

mod families;
mod files;
mod gguf;
mod hub;
mod program;
mod stops;
mod templates;
