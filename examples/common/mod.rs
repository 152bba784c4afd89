//! A Llama on candle-nn and candle-decode, with what it takes to load and prompt one.

pub mod chat;
pub mod config;
pub mod device;
#[cfg(all(test, feature = "cuda"))]
#[path = "../../tests/suite/support/driver.rs"]
pub mod driver;
pub mod files;
pub mod gguf;
pub mod llama;
pub mod options;
pub mod settings;
mod shards;
#[cfg(test)]
pub mod tiny;
pub mod weights;
