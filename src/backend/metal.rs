//! Hands a plan to candle's Metal command encoder. Nothing here waits for the GPU.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Error, MetalDevice, MetalStorage, Result, Tensor};
use candle_metal_kernels::metal::{
    Buffer as MetalBuffer, ComputeCommandEncoder, ComputePipeline, Library,
};
use objc2_metal::{
    MTLCompileOptions, MTLComputePipelineState, MTLMathFloatingPointFunctions, MTLMathMode,
    MTLResourceOptions, MTLSize,
};

use super::call::Kernels;
use super::gpu::interface::WARP;
use super::gpu::kernel::Entry;
use super::gpu::plan::Bindings;
use super::gpu::{self, Buffer, Target, metal_source};
use super::storage::{Locked, Memory, Operand, Storage};

impl Storage for MetalStorage {
    fn tensor_device(&self) -> Device {
        Device::Metal(self.device().clone())
    }

    fn read<R>(&self, then: impl FnOnce(Memory) -> R) -> R {
        let buffer = self.buffer();
        let dtype = self.dtype();
        let len = buffer.length().checked_div(dtype.size_in_bytes()).unwrap_or(0);
        then(Memory { base: std::ptr::from_ref(buffer).cast_mut().cast(), len, dtype })
    }

    fn write<R>(&mut self, then: impl FnOnce(Memory) -> R) -> R {
        self.read(then)
    }

    unsafe fn run(device: &Device, kernels: &dyn Kernels, operands: Locked<'_>) -> Result<()> {
        // SAFETY: `execute` has the conditions of this method, and gets the same operands.
        unsafe { execute(device.as_metal_device()?, kernels, operands) }
    }
}

/// A number that is equal for storages that share one buffer. On Metal, `Tensor::copy` makes such
/// storages.
pub(super) fn buffer_identity(storage: &MetalStorage) -> usize {
    std::ptr::from_ref(storage.buffer().as_ref()).addr()
}

/// How many bytes can still be allocated within the GPU's recommended working set. Metal grants
/// more, but then aborts the command buffers that use them.
pub(crate) fn free_bytes(device: &MetalDevice) -> usize {
    let gpu = device.device();
    gpu.recommended_max_working_set_size().saturating_sub(gpu.current_allocated_size())
}

/// Makes a tensor of zeros in a buffer of just its size, bypassing candle's allocator. candle's
/// pool would round the size up to a power of two, and its residency set would keep an unpooled
/// buffer alive for good.
pub(crate) fn zeros(dims: &[usize], dtype: DType, device: &MetalDevice) -> Result<Tensor> {
    let count = dims.iter().product::<usize>();
    // A fill covers a multiple of 4 bytes.
    let bytes = (count * dtype.size_in_bytes()).next_multiple_of(4);
    let options =
        MTLResourceOptions::StorageModePrivate | MTLResourceOptions::HazardTrackingModeUntracked;
    let buffer = device.device().new_buffer(bytes, options).map_err(Error::wrap)?;
    device.blit_command_encoder()?.fill_buffer(&buffer, (0, bytes), 0);
    let storage = MetalStorage::new(Arc::new(buffer), device.clone(), count, dtype);
    Ok(Tensor::from_storage(candle_core::Storage::Metal(storage), dims, BackpropOp::none(), false))
}

/// Makes a tensor of `len` bytes that the host shares with the GPU, and has `write` fill them. They
/// start as zeros. Like [`zeros`], it bypasses candle's allocator.
pub(super) fn written_by_host(
    len: usize,
    device: &MetalDevice,
    write: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    let options =
        MTLResourceOptions::StorageModeShared | MTLResourceOptions::HazardTrackingModeUntracked;
    let buffer = device.device().new_buffer(len, options).map_err(Error::wrap)?;
    // SAFETY: a shared buffer's contents are `len` bytes of host memory, which Metal clears to zero.
    // The buffer is new, so neither the GPU nor another reference reaches them.
    write(unsafe { std::slice::from_raw_parts_mut(buffer.contents(), len) })?;
    let storage = MetalStorage::new(Arc::new(buffer), device.clone(), len, DType::U8);
    Ok(Tensor::from_storage(candle_core::Storage::Metal(storage), len, BackpropOp::none(), false))
}

/// Plans the call, allocates its temporary buffers, and encodes its launches.
///
/// # Safety
/// The conditions are those of [`Storage::run`].
unsafe fn execute(device: &MetalDevice, kernels: &dyn Kernels, operands: Locked<'_>) -> Result<()> {
    // The plan gets no buffer addresses, since kernels can follow bare addresses only from Metal 3
    // on.
    let plan = gpu::plan(kernels, Target::METAL, operands, |_| Ok(None))?;
    // Everything that can fail or allocate is done before the encoder is taken, because the
    // encoder's guard holds a mutex that candle's allocations may take too.
    let table =
        (!plan.table.is_empty()).then(|| device.new_buffer_with_data(&plan.table)).transpose()?;
    let scratch = (plan.scratch_bytes > 0)
        .then(|| device.new_buffer(plan.scratch_bytes, DType::U8, "scratch"))
        .transpose()?;
    // SAFETY: `read` made `base` from a reference to the buffer, whose storage is still on loan.
    let buffer = |(memory, _): &Operand<'_>| unsafe { &*memory.base.cast::<MetalBuffer>() };
    let bindings = Bindings {
        outputs: operands.outputs.iter().map(buffer).collect(),
        inputs: operands.inputs.iter().map(buffer).collect(),
        table: table.as_deref(),
        scratch: scratch.as_deref(),
    };
    let prepared = plan.launches.iter();
    let prepared =
        prepared.map(|launch| Ok((pipeline(device, launch.kernel)?, bindings.of(launch)?)));
    let prepared = prepared.collect::<Result<Vec<_>>>()?;

    let guard = device.command_encoder()?;
    let encoder: &ComputeCommandEncoder = guard.as_ref();
    for (launch, (pipeline, buffers)) in plan.launches.iter().zip(&prepared) {
        encoder.set_compute_pipeline_state(pipeline);
        encoder.set_bytes(0, &launch.params);
        // candle puts barriers between dispatches according to the inputs and outputs that they
        // declare, so every buffer that a kernel may write is declared as an output.
        for ((index, argument), &buffer) in (1..).zip(&launch.buffers).zip(buffers) {
            match argument {
                Buffer::Input(_) => encoder.set_input_buffer(index, Some(buffer), 0),
                _ => encoder.set_output_buffer(index, Some(buffer), 0),
            }
        }
        let size = |width| MTLSize { width, height: 1, depth: 1 };
        encoder.dispatch_thread_groups(size(launch.grid.blocks), size(launch.grid.threads));
    }
    Ok(())
}

/// What has been compiled for one GPU: libraries by module name, and pipelines by kernel name.
#[derive(Default)]
struct Compiled {
    libraries: BTreeMap<&'static str, Library>,
    pipelines: BTreeMap<&'static str, ComputePipeline>,
}

/// Returns the pipeline of a kernel. Each GPU compiles a module when it first needs one of its
/// kernels, and makes each pipeline once.
fn pipeline(device: &MetalDevice, entry: &Entry) -> Result<ComputePipeline> {
    static BY_GPU: Mutex<BTreeMap<u64, Compiled>> = Mutex::new(BTreeMap::new());
    let gpu = device.device();
    let &Entry { module, name: kernel, .. } = entry;
    let mut by_gpu = BY_GPU.lock().unwrap_or_else(PoisonError::into_inner);
    let Compiled { libraries, pipelines } = by_gpu.entry(gpu.registry_id()).or_default();
    if let Some(pipeline) = pipelines.get(kernel) {
        return Ok(pipeline.clone());
    }

    let failed =
        |error| Error::Msg(format!("{module}: Metal cannot build the kernel {kernel}: {error}"));
    if !libraries.contains_key(module) {
        let library = gpu.new_library_with_source(&metal_source(module)?, Some(&safe_math()));
        libraries.insert(module, library.map_err(failed)?);
    }
    let function = libraries[module].get_function(kernel, None).map_err(failed)?;
    let pipeline = gpu.new_compute_pipeline_state_with_function(&function).map_err(failed)?;
    let width = pipeline.as_ref().threadExecutionWidth();
    if width != WARP {
        return Err(Error::Msg(format!(
            "{module}: this GPU's SIMD-groups have {width} threads, expected {WARP}"
        )));
    }
    pipelines.insert(kernel, pipeline.clone());
    Ok(pipeline)
}

/// Compile options that turn fast math off. Both of Metal's faster modes may reorder arithmetic,
/// and the default mode assumes that there is no NaN or infinity.
fn safe_math() -> objc2::rc::Retained<MTLCompileOptions> {
    let options = MTLCompileOptions::new();
    if objc2::available!(macos = 15.0, ios = 18.0) {
        options.setMathMode(MTLMathMode::Safe);
        options.setMathFloatingPointFunctions(MTLMathFloatingPointFunctions::Precise);
    } else {
        #[allow(deprecated, reason = "the only way on these systems")]
        options.setFastMathEnabled(false);
    }
    options
}
