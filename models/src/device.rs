//! Opens the device that a model runs on.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceName {
    /// The processor
    Cpu,
    /// The first NVIDIA GPU
    Cuda,
    /// The GPU of a Mac
    Metal,
}

/// Opens a device. Without a name, that is the first GPU that opens, and else the CPU.
///
/// # Errors
/// If the named device is absent, or the build lacks its feature.
pub fn open_device(name: Option<DeviceName>) -> Result<Device> {
    match name {
        None => open_device(Some(DeviceName::Cuda))
            .or_else(|_| open_device(Some(DeviceName::Metal)))
            .or(Ok(Device::Cpu)),
        Some(DeviceName::Metal) => {
            ensure!(
                cfg!(feature = "metal"),
                "--device metal needs a build with `--features metal`"
            );
            without_panicking(|| Device::new_metal(0))
                .context("Metal needs a GPU and macOS 15 or later")?
                .context("cannot open a Metal device")
        }
        Some(DeviceName::Cpu) => Ok(Device::Cpu),
        Some(DeviceName::Cuda) => {
            ensure!(cfg!(feature = "cuda"), "--device cuda needs a build with `--features cuda`");
            Device::new_cuda(0).context("cannot open a CUDA device")
        }
    }
}

/// Whether candle computes in bf16 on `device`. It builds no such kernels for cards before sm_80.
pub(crate) fn has_bf16(device: &Device) -> bool {
    let embed = || {
        let ids = Tensor::zeros(1, DType::U32, device)?;
        Tensor::zeros((1, 1), DType::BF16, device)?.index_select(&ids, 0)
    };
    embed().is_ok()
}

/// candle panics where it cannot open Metal. The panic hook belongs to the program, which may have other
/// threads, so it stays in place and reports that panic.
fn without_panicking<T>(open: fn() -> T) -> Option<T> {
    std::panic::catch_unwind(open).ok()
}

#[test]
fn a_device_that_panics_counts_as_absent() {
    assert_eq!(without_panicking::<u8>(|| panic!("no GPU")), None);
    assert_eq!(without_panicking(|| 7), Some(7));
}
