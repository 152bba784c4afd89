//! The part of the build script that lists the shaders, which Metal compiles at run time.

use std::path::Path;

/// Writes `metal_sources.rs`, a slice with the path and text of each shader source under `root`,
/// which `src/backend/gpu/metal_source.rs` includes.
pub fn list_sources(root: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let mut files = Vec::new();
    for folder in ["metal", "kernels", "kernels/entry"] {
        let folder_path = root.join(folder);
        println!("cargo::rerun-if-changed={}", folder_path.display());
        for entry in std::fs::read_dir(folder_path)? {
            let path = std::path::absolute(entry?.path())?;
            if path.extension().is_some_and(|extension| extension == "h" || extension == "metal") {
                let name = format!("{folder}/{}", path.file_name().unwrap_or_default().display());
                files.push(format!("({name:?}, include_str!({path:?}))"));
            }
        }
    }
    files.sort();
    let list = Path::new(&std::env::var("OUT_DIR")?).join("metal_sources.rs");
    Ok(std::fs::write(list, format!("&[{}]", files.join(", ")))?)
}
