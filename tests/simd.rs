//! The unit tests of the vector trait.

#[path = "../src/simd/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the kernels that use the rest are not built here")]
mod simd;
