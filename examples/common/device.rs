//! The `--device` flag.

use anyhow::{Context, Result, ensure};
use candle_core::Device;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum DeviceName {
    Cpu,
    Cuda,
    Metal,
}

/// Without a name, the first GPU that opens, and else the CPU.
pub fn open(name: Option<DeviceName>) -> Result<Device> {
    match name {
        None => open(Some(DeviceName::Cuda))
            .or_else(|_| open(Some(DeviceName::Metal)))
            .or(Ok(Device::Cpu)),
        Some(DeviceName::Metal) => {
            ensure!(
                cfg!(feature = "metal"),
                "--device metal needs a build with `--features metal`"
            );
            Device::new_metal(0).context("cannot open a Metal device")
        }
        Some(DeviceName::Cpu) => Ok(Device::Cpu),
        Some(DeviceName::Cuda) => {
            ensure!(cfg!(feature = "cuda"), "--device cuda needs a build with `--features cuda`");
            Device::new_cuda(0).context("cannot open a CUDA device")
        }
    }
}
