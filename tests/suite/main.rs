//! The operator suite. Each test is written once, and runs on every device and instruction set.

mod causal_softmax;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(any(feature = "cuda", feature = "metal", metal_stand_in))]
mod gpu;
mod keep_accepted;
mod kv_cache;
mod nn;
mod promises;
mod random_sample;
mod rms_norm;
mod sampler;
mod scatter;
mod support;
