//! Sets `cfg(gpu)`, under which the suite tests a GPU back end and not the CPU's kernels.
//! `metal/build.rs` sets it too, together with `cfg(metal_stand_in)`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(gpu, metal_stand_in)");
    if cfg!(any(feature = "cuda", feature = "metal")) {
        println!("cargo::rustc-cfg=gpu");
    }
}
