//! A decoder on candle-nn and candle-decode, with what it takes to load and prompt one.

pub mod answer;
pub mod chat;
pub mod config;
pub mod console;
pub mod decoder;
pub mod device;
#[cfg(all(test, feature = "cuda"))]
#[path = "../../../tests/suite/support/driver.rs"]
pub mod driver;
pub mod engine;
pub mod files;
pub mod gguf;
pub mod hub;
mod layer;
pub mod lookup;
pub mod options;
mod python;
pub mod settings;
mod shards;
pub mod stops;
pub mod stream;
pub mod template;
#[cfg(test)]
pub mod tiny;
pub mod weights;
