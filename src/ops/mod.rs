//! The operators. Each `mod.rs` checks the arguments, once for every back end.

mod apart;
pub(crate) mod causal_softmax;
pub(crate) mod keep_accepted;
pub(crate) mod random_sample;
pub(crate) mod rms_norm;
pub(crate) mod scatter;
