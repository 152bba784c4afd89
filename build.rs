//! Prepares the GPU kernels. The `cuda` feature compiles them to PTX, and the `metal` feature lists
//! the sources to embed. Without either feature, no kernel is built and no GPU toolkit is needed.

#[cfg(feature = "cuda")]
#[path = "cuda/build.rs"]
mod cuda;
#[cfg(feature = "cuda")]
#[path = "src/backend/gpu/interface/mod.rs"]
#[expect(dead_code, unused_imports, reason = "only the header is used here")]
mod interface;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `metal_stand_in` is for this repository's tests: see tests/metal. It is not a Cargo feature,
    // because the published package lacks that folder.
    println!("cargo::rustc-check-cfg=cfg(metal_stand_in)");
    println!("cargo::rerun-if-env-changed=CANDLE_DECODE_METAL_STAND_IN");
    let stand_in = std::env::var_os("CANDLE_DECODE_METAL_STAND_IN").is_some();
    if stand_in {
        println!("cargo::rustc-cfg=metal_stand_in");
    }
    if (stand_in || cfg!(feature = "metal"))
        && let Err(error) = list_metal_sources()
    {
        println!("cargo::error=cannot list the Metal sources: {error}");
    }
    #[cfg(feature = "cuda")]
    if let Err(error) = cuda::compile() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

/// Writes `metal_sources.rs`, a slice with the path and text of each shader source, which
/// `src/backend/gpu/metal_source.rs` includes.
fn list_metal_sources() -> Result<(), Box<dyn std::error::Error>> {
    let mut files = Vec::new();
    for folder in ["metal", "kernels", "kernels/entry"] {
        println!("cargo::rerun-if-changed={folder}");
        for entry in std::fs::read_dir(folder)? {
            let path = std::path::absolute(entry?.path())?;
            if path.extension().is_some_and(|extension| extension == "h" || extension == "metal") {
                let name = format!("{folder}/{}", path.file_name().unwrap_or_default().display());
                files.push(format!("({name:?}, include_str!({path:?}))"));
            }
        }
    }
    files.sort();
    let list = std::path::Path::new(&std::env::var("OUT_DIR")?).join("metal_sources.rs");
    Ok(std::fs::write(list, format!("&[{}]", files.join(", ")))?)
}
