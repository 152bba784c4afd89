//! Runs an operator as a candle custom op, on the device of its tensors.
//!
//! An operator checks its arguments and describes itself as an [`Operator`]. Then [`allocate`] or
//! [`write()`] takes candle's locks and hands the memory to the kernel of the right back end.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod custom_op;
pub(crate) mod gpu;
#[cfg(feature = "metal")]
pub(crate) mod metal;
#[cfg(metal_stand_in)]
#[path = "../../tests/metal/backend.rs"]
mod metal_stand_in;
mod sharing;
mod storage;

use candle_core::{DType, Device, Result, Shape};

use crate::simd::dispatch::InstructionSet;
pub(crate) use custom_op::{allocate, write};
pub(crate) use sharing::{first_overlap, overlaps};
pub(crate) use storage::check_host_storage;

/// Whether the CPU kernels serve `device`.
///
/// There an operator writes its outputs one call at a time: candle's own operators lock two inputs in
/// any order, which can deadlock with a call that holds both for writing. On a GPU, one launch for all
/// outputs is worth that limit.
pub(crate) fn runs_on_host(device: &Device) -> bool {
    // The stand-in for Metal runs on host tensors, and leaves only the scalar kernels as its reference.
    device.is_cpu() && !(cfg!(metal_stand_in) && InstructionSet::active() != InstructionSet::Scalar)
}

/// A checked call: everything that its kernels need beside the tensors.
pub(crate) trait Operator {
    fn name(&self) -> &'static str;

    /// No output is empty, nor any input unless the operator passes such a one. Outputs are apart from
    /// each other, and an input is apart from each output unless the operator has asked for the very
    /// same view. The output of [`allocate`] is *new*: it is contiguous, and alone in its storage.
    fn cpu(&self, outputs: &[cpu::Output<'_>], inputs: &[cpu::Input<'_>]) -> Result<()>;

    /// The launches for CUDA and Metal, with operands as for [`Self::cpu`].
    #[cfg_attr(
        not(any(feature = "cuda", feature = "metal", metal_stand_in)),
        allow(dead_code, reason = "only a GPU back end runs plans")
    )]
    fn gpu(&self, outputs: &[gpu::View<'_>], inputs: &[gpu::View<'_>]) -> Result<gpu::Plan>;
}

/// An operator whose result is a new tensor.
///
/// # Safety
/// When a kernel returns `Ok`, it has written every element of its one output, and read none before
/// writing it.
pub(crate) unsafe trait Allocating: Operator {
    /// The shape and dtype of the result, from those of the first input.
    fn result(&self, shape: &Shape, dtype: DType) -> (Shape, DType) {
        (shape.clone(), dtype)
    }
}
