//! Runs an operator as a candle custom op, on the device of its tensors.
//!
//! An operator checks its arguments and describes itself as an [`Operator`]. Then [`allocate`] or
//! [`write()`] takes candle's locks and hands the memory to the kernel of the right back end.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod custom_op;
pub(crate) mod gpu;
#[cfg(not(feature = "cuda"))]
#[path = "no_graph.rs"]
pub(crate) mod graph;
#[cfg(feature = "metal")]
pub(crate) mod metal;
#[cfg(metal_stand_in)]
#[path = "../../tests/metal/backend.rs"]
mod metal_stand_in;
pub(crate) mod moving_scratch;
mod sharing;
mod spare;
mod storage;
mod thread_order;

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};

use crate::simd::dispatch::InstructionSet;
#[cfg(feature = "cuda")]
pub(crate) use cuda::graph;
pub(crate) use custom_op::{allocate, allocate_and_write, write};
pub(crate) use sharing::{first_overlap, overlaps};
pub(crate) use spare::Spare;
pub(crate) use storage::{check_host_storage, unexpected_dtype};
pub(crate) use thread_order::ThreadOrder;

/// Whether the CPU kernels serve `device`.
///
/// On such a device, an operator with several outputs writes each in a call of its own. candle's
/// operators lock two inputs in any order, which can deadlock with a call that holds both for
/// writing. On a GPU that risk is accepted, so that one launch can write all outputs.
pub(crate) fn runs_on_host(device: &Device) -> bool {
    // The tests' stand-in for Metal runs on host tensors. It serves every instruction set but the
    // scalar one, whose CPU kernels remain as its reference.
    device.is_cpu() && !(cfg!(metal_stand_in) && InstructionSet::active() != InstructionSet::Scalar)
}

/// The GPU that plans for `device` are made for, or `None` if the CPU kernels serve it.
pub(crate) fn target(device: &Device) -> Result<Option<gpu::Target>> {
    match device {
        _ if runs_on_host(device) => Ok(None),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::target(device).map(Some),
        #[cfg(not(feature = "cuda"))]
        Device::Cuda(_) => Err(candle_core::Error::NotCompiledWithCudaSupport),
        // The CPU gets here only under the stand-in for Metal.
        Device::Metal(_) | Device::Cpu => Ok(Some(gpu::Target::METAL)),
    }
}

/// Copies a tensor of one dimension to the host. It fails if any work that leads to the tensor has
/// failed.
pub(crate) fn read_back<T: WithDType>(tensor: &Tensor) -> Result<Vec<T>> {
    // candle's read-back checks only Metal's last command buffer for errors, while `synchronize`
    // checks them all.
    if tensor.device().is_metal() {
        tensor.device().synchronize()?;
    }
    tensor.to_vec1()
}

/// A call whose arguments have been checked. It holds everything that its kernels need except the
/// tensors.
///
/// # Safety
/// A GPU runs the plan without bounds checks. Given operands that meet the operator's documented
/// conditions, the planned kernels must stay inside the operands' views, and must write no operand
/// but the outputs.
pub(crate) unsafe trait Operator {
    fn name(&self) -> &'static str;

    /// Runs the CPU kernel.
    ///
    /// # Safety
    /// The operands meet the safety conditions of [`write()`] or [`allocate`].
    unsafe fn cpu(&self, outputs: &[cpu::Output<'_>], inputs: &[cpu::Input<'_>]) -> Result<()>;

    /// Adds the launches for CUDA or Metal to `plan`, with operands as for [`Self::cpu`].
    #[cfg_attr(
        not(any(feature = "cuda", feature = "metal", metal_stand_in)),
        allow(dead_code, reason = "only a GPU back end runs plans")
    )]
    fn gpu(
        &self,
        plan: &mut gpu::Plan,
        outputs: &[gpu::View<'_>],
        inputs: &[gpu::View<'_>],
    ) -> Result<()>;

    /// The place where this call finds the temporary buffers of an earlier call, and leaves its own
    /// for the next. With `None`, every call allocates and frees them.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only CUDA keeps any"))]
    fn spare(&self) -> Option<&Spare> {
        None
    }
}

/// An operator whose result is a new tensor.
///
/// # Safety
/// When a kernel returns `Ok`, it has written every element of its first output, and read none before
/// writing it.
pub(crate) unsafe trait Allocating: Operator {
    /// Returns the shape and dtype of the result, given those of the first input.
    fn result(&self, shape: &Shape, dtype: DType) -> (Shape, DType) {
        (shape.clone(), dtype)
    }
}
