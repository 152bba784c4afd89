//! Prepares the GPU kernels. The `cuda` feature compiles them to PTX, and the `metal` feature lists
//! the sources to embed. Without either feature, no kernel is built and no GPU toolkit is needed.

#[cfg(feature = "cuda")]
#[path = "cuda/build.rs"]
mod cuda;
#[cfg(feature = "cuda")]
#[path = "src/backend/gpu/interface/mod.rs"]
#[expect(dead_code, unused_imports, reason = "only the header is used here")]
mod interface;
#[cfg(feature = "metal")]
#[path = "metal/build.rs"]
mod metal;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "metal")]
    if let Err(error) = metal::list_sources(".".as_ref()) {
        println!("cargo::error=cannot list the Metal sources: {error}");
    }
    #[cfg(feature = "cuda")]
    if let Err(error) = cuda::compile() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}
