//! Hands a plan to candle's CUDA stream. Nothing here waits for the GPU.

mod card;
pub(crate) mod graph;
mod handover;
pub(super) mod ptx;
mod temporaries;

use std::ffi::c_void;

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut, result};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, Device, Error, Result};

use self::card::Card;
pub(super) use self::handover::Handover;
pub(super) use self::temporaries::Temporaries;
use super::call::Kernels;
use super::gpu::plan::Bindings;
use super::gpu::{self, Grid, Plan, Target};
use super::storage::{Locked, Memory, Operand, Storage};

pub(super) fn target(device: &CudaDevice) -> Result<Target> {
    Ok(Card::of(device)?.target)
}

/// Calls `$then` with the device address of a slice of any dtype. cudarc makes the stream wait for
/// the slice's earlier uses on other streams. Its guard records this use when it is dropped, which
/// is after the launches.
macro_rules! lend {
    ($storage:ident, $slice:expr, $address:ident, $then:ident) => {
        lend!($storage, $slice, $address, $then; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    ($storage:ident, $slice:expr, $address:ident, $then:ident; $($variant:ident)*) => {{
        let stream = $storage.device.cuda_stream();
        let dtype = $storage.dtype();
        let (len, (address, _guard)) = match $slice {
            $(CudaStorageSlice::$variant(slice) => (slice.len(), slice.$address(&stream)),)*
        };
        $then(Memory { base: std::ptr::without_provenance_mut(address as usize), len, dtype })
    }};
}

impl Storage for CudaStorage {
    fn tensor_device(&self) -> Device {
        Device::Cuda(self.device.clone())
    }

    fn read<R>(&self, then: impl FnOnce(Memory) -> R) -> R {
        lend!(self, &self.slice, device_ptr, then)
    }

    fn write<R>(&mut self, then: impl FnOnce(Memory) -> R) -> R {
        lend!(self, &mut self.slice, device_ptr_mut, then)
    }

    unsafe fn run(device: &Device, kernels: &dyn Kernels, operands: Locked<'_>) -> Result<()> {
        // SAFETY: `execute` has the conditions of this method, and gets the same operands.
        unsafe { execute(device.as_cuda_device()?, kernels, operands) }
    }
}

fn address(memory: Memory) -> u64 {
    memory.base.addr() as u64
}

/// Plans the call, prepares its temporary buffers, and queues its launches.
///
/// # Safety
/// The conditions are those of [`Storage::run`].
unsafe fn execute(device: &CudaDevice, kernels: &dyn Kernels, operands: Locked<'_>) -> Result<()> {
    let card = Card::of(device)?;
    let plan = gpu::plan(kernels, card.target, operands, |memory| match address(memory) {
        // Kernels need storages that are aligned to 16 bytes. The driver's own allocations always
        // are, but a slice can wrap any pointer.
        aligned if aligned.is_multiple_of(16) => Ok(Some(aligned)),
        other => Err(Error::Msg(format!(
            "{}: a storage starts at {other:#x}, expected a multiple of 16",
            kernels.name()
        ))),
    })?;
    let spare = kernels.spare();
    let earlier = spare.and_then(|spare| spare.replace(None));
    let mut temporaries = Temporaries::for_plan(device, &plan, earlier)?;
    // SAFETY: the caller guarantees that the operands are on loan and suit the operator. The plan
    // and the temporaries were just made for these operands.
    unsafe { launch_all(device, &card, &plan, operands, &mut temporaries) }?;
    if let Some(spare) = spare.filter(|_| temporaries.is_worth_keeping()) {
        spare.replace(Some(temporaries));
    }
    Ok(())
}

/// Queues the plan's launches, in order, on the device's stream.
///
/// # Safety
/// The operands meet the conditions of [`Storage::run`], and are those for which the plan and the
/// temporaries were made.
unsafe fn launch_all(
    device: &CudaDevice,
    card: &Card,
    plan: &Plan,
    operands: Locked<'_>,
    temporaries: &mut Temporaries,
) -> Result<()> {
    let stream = device.cuda_stream();
    let table = temporaries.table.as_mut().map(|table| table.device_ptr_mut(&stream));
    let scratch = temporaries.scratch.as_mut().map(|scratch| scratch.device_ptr_mut(&stream));
    let addresses = |operands: &[Operand<'_>]| operands.iter().map(|o| address(o.0)).collect();
    let bindings = Bindings {
        outputs: addresses(operands.outputs),
        inputs: addresses(operands.inputs),
        table: table.as_ref().map(|table| table.0),
        scratch: scratch.as_ref().map(|scratch| scratch.0),
    };

    stream.context().bind_to_thread().w()?;
    for launch in &plan.launches {
        let function = card.function(device, launch)?;
        let pointers = bindings.of(launch)?;
        // The driver takes the address of each argument: the parameter struct, then one device
        // pointer for each buffer.
        let arguments = std::iter::once(launch.params.as_ptr());
        let arguments = arguments.chain(pointers.iter().map(std::ptr::from_ref));
        let mut arguments: Vec<*mut c_void> = arguments.map(|at| at.cast_mut().cast()).collect();
        let Grid { blocks, threads } = launch.grid;
        // SAFETY: `device` keeps the function loaded. The kernel's signature was generated from the
        // declaration against which the plan was checked, and the driver only reads the arguments.
        // The plan keeps the kernel inside the views, which lie inside their buffers.
        unsafe {
            result::launch_kernel(
                function,
                (blocks as u32, 1, 1),
                (threads as u32, 1, 1),
                launch.kernel.shared_bytes as u32,
                stream.cu_stream(),
                &mut arguments,
            )
        }
        .w()?;
    }
    Ok(())
}
