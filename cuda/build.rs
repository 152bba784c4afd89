//! The part of the build script that compiles the kernels to PTX.
//!
//! The driver compiles a whole module for its card when the module is loaded. So each kernel becomes a
//! module of its own, and a program pays only for the kernels that it runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The environment variables that may name a CUDA toolkit's folder.
const HOMES: [&str; 3] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"];

/// Each architecture, with the folder and the extension of its sources. The slowest to build come first.
const SOURCES: [(u32, &str, &str); 2] = [(80, "cuda/sm80", "cu"), (75, "kernels/entry", "h")];

/// Finds the compiler: `$NVCC` if it is set, and otherwise the first `nvcc` that runs, on `PATH` or
/// in a toolkit's folder.
fn find_nvcc() -> Result<PathBuf> {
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
    let found = candidates.iter().find(runs).cloned().ok_or_else(|| {
        format!(
            "the `cuda` feature needs nvcc, and none of {candidates:?} runs. Install NVIDIA's CUDA \
             Toolkit (https://developer.nvidia.com/cuda-downloads), and put nvcc on PATH."
        )
    });
    Ok(found?)
}

fn compile_to_ptx(nvcc: &Path, out: &Path, source: &Path, architecture: u32) -> Result<String> {
    let stem = source.file_stem().unwrap_or_default().display();
    let ptx = out.join(format!("{stem}.compute_{architecture}"));
    let mut command = Command::new(nvcc);
    // If nvcc could fuse products into sums, the sampler's tokens would differ from the CPU's.
    command.args(["--ptx", "-O3", "-std=c++17", "--fmad=false", "-x", "cu"]);
    command.arg(format!("-arch=compute_{architecture}"));
    command.arg("-include").arg(std::path::absolute("cuda/common.cuh")?);
    command.arg("-I").arg(out).arg(source).arg("-o").arg(&ptx);
    if let Some(compiler) = env::var_os("NVCC_CCBIN") {
        // candle's own kernels are built with this flag, so what builds those must build these.
        command.arg("-allow-unsupported-compiler").arg("-ccbin").arg(compiler);
    }
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("nvcc failed:\n{}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(fs::read_to_string(ptx)?)
}

/// Cuts a PTX module into one module per kernel, each with the kernel's name. Every function is
/// inlined, so the kernels have nothing in common but the text before the first one and, with
/// `-lineinfo`, the list of source files after the last.
fn split_kernels(ptx: &str) -> impl Iterator<Item = (&str, String)> {
    const ENTRY: &str = ".visible .entry ";
    let last_entry = ptx.rfind(ENTRY).unwrap_or(0);
    let end = ptx[last_entry..].find("\n\t.file").map_or(ptx.len(), |at| last_entry + at);
    let (code, source_files) = ptx.split_at(end);
    let mut parts = code.split(ENTRY);
    let preamble = parts.next().unwrap_or_default();
    parts.filter_map(move |part| {
        Some((part.split_once('(')?.0, [preamble, ENTRY, part, source_files].concat()))
    })
}

/// Runs `work` on every job, on as many threads as cargo allows jobs.
fn in_parallel<J: Send>(jobs: Vec<J>, work: impl Fn(J) -> Result<()> + Sync) -> Result<()> {
    let threads: usize = env::var("NUM_JOBS")?.parse()?;
    let jobs = Mutex::new(jobs.into_iter());
    let drain = || std::iter::from_fn(|| jobs.lock().ok()?.next()).try_for_each(&work);
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(drain)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker has panicked"))
    })
}

/// Writes `interface.h`, compiles every source, and leaves one PTX file per kernel and architecture
/// in `OUT_DIR`.
pub fn compile() -> Result<()> {
    for folder in ["cuda", "kernels"] {
        println!("cargo::rerun-if-changed={folder}");
    }
    for name in
        HOMES.iter().chain(&["NVCC", "NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"])
    {
        println!("cargo::rerun-if-env-changed={name}");
    }
    let nvcc = find_nvcc()?;
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    fs::write(out.join("interface.h"), super::interface::header())?;

    let folder_of = |architecture| out.join(format!("compute_{architecture}"));
    let mut jobs = Vec::new();
    for (architecture, folder, extension) in SOURCES {
        if folder_of(architecture).exists() {
            fs::remove_dir_all(folder_of(architecture))?;
        }
        fs::create_dir(folder_of(architecture))?;
        for entry in fs::read_dir(folder)? {
            let source = entry?.path();
            if source.extension().is_some_and(|found| found == extension) {
                jobs.push((source, architecture));
            }
        }
    }
    in_parallel(jobs, |(source, architecture)| {
        let ptx = compile_to_ptx(&nvcc, &out, &source, architecture)?;
        for (name, module) in split_kernels(&ptx) {
            fs::write(folder_of(architecture).join(format!("{name}.ptx")), module)?;
        }
        Ok(())
    })?;
    list_kernels(&out, [folder_of(75), folder_of(80)])
}

/// Writes the lists of kernel names and of their PTX, which `src/backend/cuda/ptx.rs` includes.
fn list_kernels(out: &Path, folders: [PathBuf; 2]) -> Result<()> {
    let mut kernels = BTreeMap::<String, [Option<PathBuf>; 2]>::new();
    for (index, folder) in folders.iter().enumerate() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let name = path.file_stem().unwrap_or_default().display().to_string();
            kernels.entry(name).or_default()[index] = Some(path);
        }
    }
    let mut names = String::new();
    let mut texts = String::new();
    for (name, paths) in kernels {
        let builds = match paths {
            [Some(_), Some(_)] => "PortableAndSm80",
            [Some(_), None] => "Portable",
            [None, _] => "Sm80",
        };
        names += &format!("({name:?}, Builds::{builds}),\n");
        let [portable, sm80] = paths
            .map(|path| path.map_or("None".into(), |path| format!("Some(include_str!({path:?}))")));
        texts += &format!("Ptx {{ portable: {portable}, sm80: {sm80} }},\n");
    }
    fs::write(out.join("kernel_names.rs"), format!("&[{names}]"))?;
    Ok(fs::write(out.join("kernel_ptx.rs"), format!("&[{texts}]"))?)
}
