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

/// candle panics where it cannot open Metal. This runs before the program starts any thread, so
/// silencing the panic hook hides nothing else.
fn without_panicking<T>(open: fn() -> T) -> Option<T> {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let opened = std::panic::catch_unwind(open);
    std::panic::set_hook(hook);
    opened.ok()
}

#[test]
fn a_device_that_panics_counts_as_absent() {
    assert_eq!(without_panicking::<u8>(|| panic!("no GPU")), None);
    assert_eq!(without_panicking(|| 7), Some(7));
}
