//! A paged key-value cache that is written in place, with one length per sequence.
//!
//! A forward pass is a [`Step`]: begin it with each sequence's number of new tokens, append every
//! layer's keys and values, and commit. [`nn::Attention`](crate::nn::Attention) appends and attends in
//! one call.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
//!
//! // Two layers of 4 heads of 64, with 8,192 tokens for any number of sequences.
//! let config = CacheConfig::new([LayerShape::new(4, 64); 2], DType::F16, Capacity::tokens(8192));
//! assert_eq!(config.bytes()?, 16 << 20);
//! let mut cache = KvCache::new(&config, &Device::Cpu)?;
//! let (first, second) = (cache.add_sequence()?, cache.add_sequence()?);
//!
//! // Five tokens of one sequence and one of the other, packed without padding.
//! let mut step = cache.begin_step(&[(first, 5), (second, 1)])?;
//! for layer in 0..2 {
//!     let k = Tensor::ones((6, 4, 64), DType::F32, &Device::Cpu)?;
//!     step.append(layer, &k, &k)?;
//!     let (keys, _values) = step.read(layer, first)?;
//!     assert_eq!(keys.dims(), [4, 5, 64]);
//! }
//! step.commit()?;
//! assert_eq!(cache.length(second)?, 1);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Three things fit more tokens into the same memory: [`LayerShape::window`], an [FP8](LayerShape::scales)
//! dtype, and [`PrefixCache`].
//!
//! [`scatter`] and [`keep_accepted`] are the bare operators, for tensors that you manage yourself.

mod branches;
mod cache;
mod compaction;
mod config;
mod error;
mod forecast;
mod groups;
mod layers;
mod overruns;
mod page_list;
mod pages;
mod prefix;
mod reading;
mod replay;
mod reservation;
mod reuse;
mod sequences;
mod step;
mod storage;
mod tables;
mod workspace;

pub use self::cache::KvCache;
pub use self::config::{CacheConfig, Capacity, LayerShape};
pub use self::error::CacheError;
pub use self::prefix::{PrefixCache, PrefixStats};
pub(crate) use self::replay::Effects;
pub use self::reuse::{Reusable, SavedPage};
pub use self::sequences::SequenceId;
pub use self::step::{Step, StepSequence};
pub use crate::ops::keep_accepted::{Draft, keep_accepted};
pub use crate::ops::scatter::scatter;
