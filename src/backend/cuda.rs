//! Hands a plan to candle's CUDA stream. Nothing here waits for the GPU.

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{
    DevicePtr, DevicePtrMut, DeviceRepr, LaunchConfig, PushKernelArg,
};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, Device, Error, Result};

use super::Operator;
use super::gpu::{Buffer, PARAM_WORDS, View};
use super::storage::{Memory, Operand, Storage};

/// The name and PTX of each file in `cuda/`.
const MODULES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// Lends a slice's address. The guard makes the stream wait for the slice's earlier uses on other
/// streams, and records this use when it drops, after the launches.
macro_rules! lend {
    ($storage:ident, $slice:expr, $address:ident, $then:ident) => {
        lend!($storage, $slice, $address, $then; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    ($storage:ident, $slice:expr, $address:ident, $then:ident; $($variant:ident)*) => {{
        let (stream, dtype) = ($storage.device.cuda_stream(), $storage.dtype());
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

    unsafe fn run(
        device: &Device,
        operator: &dyn Operator,
        outputs: &[Operand<'_>],
        inputs: &[Operand<'_>],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { execute(device.as_cuda_device()?, operator, outputs, inputs) }
    }
}

/// The driver copies as much of this as the kernel declares.
#[repr(transparent)]
struct ParamWords([u64; PARAM_WORDS]);

// SAFETY: plain integers.
unsafe impl DeviceRepr for ParamWords {}

fn address(&(memory, _): &Operand<'_>) -> u64 {
    memory.base.addr() as u64
}

fn views<'a>(operator: &dyn Operator, operands: &[Operand<'a>]) -> Result<Vec<View<'a>>> {
    let view = |operand: &Operand<'a>| match address(operand) {
        // The driver's own allocations always are, but a slice can wrap any pointer.
        aligned if aligned.is_multiple_of(16) => View::new(operand.0, operand.1, Some(aligned)),
        other => {
            let name = operator.name();
            Err(Error::Msg(format!(
                "{name}: a storage starts at {other:#x}, expected a multiple of 16"
            )))
        }
    };
    operands.iter().map(view).collect()
}

/// # Safety
/// As [`Storage::run`].
unsafe fn execute(
    device: &CudaDevice,
    operator: &dyn Operator,
    outputs: &[Operand<'_>],
    inputs: &[Operand<'_>],
) -> Result<()> {
    let plan = operator.gpu(&views(operator, outputs)?, &views(operator, inputs)?)?;
    // These two are allocated and freed in stream order, so they outlive the launches.
    let mut table = (!plan.table.is_empty()).then(|| device.clone_htod(&plan.table)).transpose()?;
    // SAFETY: a plan's kernels write scratch before they read it.
    let mut scratch = (plan.scratch_bytes > 0)
        .then(|| unsafe { device.alloc::<u8>(plan.scratch_bytes) })
        .transpose()?;
    let stream = device.cuda_stream();
    let table = table.as_mut().map(|table| table.device_ptr_mut(&stream));
    let scratch = scratch.as_mut().map(|scratch| scratch.device_ptr_mut(&stream));

    for launch in &plan.launches {
        // A name without PTX fails to load, and says so.
        let ptx =
            MODULES.iter().find(|module| module.0 == launch.module).map_or("", |module| module.1);
        let module = format!("candle_decode_{}_{}", env!("CARGO_PKG_VERSION"), launch.module);
        let kernel = device.get_or_load_custom_func(&launch.kernel, &module, ptx)?;
        let pointers = launch.buffers.iter().map(|buffer| match *buffer {
            Buffer::Output(index) => address(&outputs[index]),
            Buffer::Input(index) => address(&inputs[index]),
            Buffer::Table => table.as_ref().map_or(0, |table| table.0),
            Buffer::Scratch => scratch.as_ref().map_or(0, |scratch| scratch.0),
            Buffer::AllOutputs => 0,
        });
        let (params, pointers) = (ParamWords(launch.params), pointers.collect::<Vec<u64>>());
        let mut arguments = kernel.builder();
        arguments.arg(&params);
        pointers.iter().for_each(|pointer| _ = arguments.arg(pointer));
        let config = LaunchConfig {
            grid_dim: (launch.blocks, 1, 1),
            block_dim: (launch.threads, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the compilers on both sides checked that the kernel takes this struct and this many
        // pointers. The plan keeps it inside the views, which lie inside their buffers.
        unsafe { arguments.launch(config) }.w()?;
    }
    Ok(())
}
