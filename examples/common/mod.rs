//! A Llama on candle-nn and candle-decode, with what it takes to load and prompt one.

pub mod chat;
pub mod config;
pub mod device;
pub mod files;
pub mod llama;
pub mod options;
pub mod settings;
mod shards;
#[cfg(test)]
pub mod tiny;
