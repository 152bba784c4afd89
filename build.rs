//! Under the `cuda` feature, compiles `cuda/` to PTX, and under `metal` lists the sources to embed.
//! Without them, nothing is needed or done.

#[cfg(feature = "cuda")]
#[path = "src/backend/gpu/interface/mod.rs"]
#[expect(dead_code, unused_imports, reason = "only the header is used here")]
mod interface;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // For this repository's tests: see tests/metal. It is no feature, since a package lacks that folder.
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
    if let Err(message) = cuda::compile() {
        message.lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn list_metal_sources() -> Result<(), Box<dyn std::error::Error>> {
    let mut files = Vec::new();
    for folder in ["metal", "kernels"] {
        println!("cargo::rerun-if-changed={folder}");
        for entry in std::fs::read_dir(folder)? {
            let path = std::path::absolute(entry?.path())?;
            if path.extension().is_some_and(|extension| extension == "h" || extension == "metal") {
                let name = path.file_name().unwrap_or_default();
                files.push(format!("({name:?}, include_str!({path:?}))"));
            }
        }
    }
    files.sort();
    let list = std::path::Path::new(&std::env::var("OUT_DIR")?).join("metal_sources.rs");
    Ok(std::fs::write(list, format!("&[{}]", files.join(", ")))?)
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::path::{Path, PathBuf};
    use std::process::{Command, Stdio};
    use std::{env, fs};

    const HOMES: [&str; 3] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"];

    /// `$NVCC`, else the one on `PATH`, else a toolkit's.
    fn find_nvcc() -> Result<PathBuf, String> {
        let homes = HOMES.iter().filter_map(env::var_os).chain(["/usr/local/cuda".into()]);
        let candidates = match env::var_os("NVCC") {
            Some(named) => vec![named.into()],
            None => ["nvcc".into()]
                .into_iter()
                .chain(homes.map(|home| Path::new(&home).join("bin/nvcc")))
                .collect(),
        };
        let runs = |nvcc: &&PathBuf| {
            Command::new(nvcc).arg("--version").output().is_ok_and(|out| out.status.success())
        };
        candidates.iter().find(runs).cloned().ok_or_else(|| {
            format!(
                "the `cuda` feature needs nvcc, and none of {candidates:?} runs. Install NVIDIA's CUDA Toolkit \
                 (https://developer.nvidia.com/cuda-downloads), then put nvcc on PATH, or set CUDA_HOME or NVCC."
            )
        })
    }

    pub fn compile() -> Result<(), String> {
        ["cuda", "kernels"].iter().for_each(|folder| println!("cargo::rerun-if-changed={folder}"));
        HOMES
            .iter()
            .chain(&["NVCC", "NVCC_CCBIN"])
            .for_each(|name| println!("cargo::rerun-if-env-changed={name}"));
        let nvcc = find_nvcc()?;
        let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
        let text = |error: std::io::Error| error.to_string();
        fs::write(out.join("interface.h"), super::interface::header()).map_err(text)?;

        let (mut running, mut modules) = (Vec::new(), Vec::new());
        for entry in fs::read_dir("cuda").map_err(text)? {
            let source = entry.map_err(text)?.path();
            let Some(name) = source.file_name().and_then(|name| name.to_str()?.strip_suffix(".cu"))
            else {
                continue;
            };
            let ptx = out.join(format!("{name}.ptx"));
            let mut command = Command::new(&nvcc);
            // The driver compiles PTX for its own card, so one target serves all from sm_75 on. Fusing
            // products into sums at will would make the sampler's tokens differ from the CPU's.
            command.args(["--ptx", "-arch=compute_75", "-O3", "-std=c++17", "--fmad=false"]);
            command.arg("-I").arg(&out).arg(&source).arg("-o").arg(&ptx);
            if let Some(compiler) = env::var_os("NVCC_CCBIN") {
                command.arg("-ccbin").arg(compiler);
            }
            running.push(command.stderr(Stdio::piped()).spawn().map_err(text)?);
            modules.push(format!("({name:?}, include_str!({ptx:?}))"));
        }
        for child in running {
            let output = child.wait_with_output().map_err(text)?;
            if !output.status.success() {
                return Err(format!("nvcc failed:\n{}", String::from_utf8_lossy(&output.stderr)));
            }
        }
        modules.sort();
        fs::write(out.join("modules.rs"), format!("&[{}]", modules.join(", "))).map_err(text)
    }
}
