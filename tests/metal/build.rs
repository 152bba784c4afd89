//! Copies the library's sources to `OUT_DIR`, with this folder's `device.rs` in the place of
//! `src/backend/device.rs`.

#[path = "../../metal/build.rs"]
mod metal;

use std::path::{Path, PathBuf};
use std::{fs, io};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!(r#"cargo::rustc-check-cfg=cfg(feature, values("cuda", "metal"))"#);
    println!("cargo::rustc-check-cfg=cfg(gpu, metal_stand_in)");
    println!("cargo::rustc-cfg=gpu");
    println!("cargo::rustc-cfg=metal_stand_in");
    println!("cargo::rerun-if-changed=../../src");
    println!("cargo::rerun-if-changed=device.rs");

    let root = Path::new("../..");
    metal::list_sources(root)?;
    let copy = PathBuf::from(std::env::var("OUT_DIR")?).join("src");
    copy_folder(&root.join("src"), &copy)?;

    // Without its `metal` feature, the library leaves out the module that assembles the shaders.
    let assembler = "#[path = \"gpu/metal_source.rs\"]\nmod metal_source;\n";
    fs::write(copy.join("backend/device.rs"), fs::read_to_string("device.rs")? + assembler)?;

    // A file that `include!` reads cannot hold the crate's documentation.
    let library = fs::read_to_string(root.join("src/lib.rs"))?;
    let items: Vec<_> = library.lines().filter(|line| !line.starts_with("//!")).collect();
    Ok(fs::write(copy.join("lib.rs"), items.join("\n"))?)
}

/// Replaces the folder `to` with a copy of `from`.
fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    if to.exists() {
        fs::remove_dir_all(to)?;
    }
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let copy = to.join(entry.file_name());
        match entry.file_type()?.is_dir() {
            true => copy_folder(&entry.path(), &copy)?,
            false => fs::copy(entry.path(), copy).map(drop)?,
        }
    }
    Ok(())
}
