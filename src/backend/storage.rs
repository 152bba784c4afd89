//! The interface between the custom ops and the storage of each back end.
//!
//! A back end implements [`Storage`], which lends a locked storage's memory and runs an operator on
//! the memory that was lent.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{DType, Error, Layout, Result, Shape, Tensor};

use super::call::Kernels;
use crate::layout::extent;

/// The location of a storage's elements. It is valid only while that storage stays locked.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    /// A pointer that only its own back end can interpret: a host address on the CPU, a device
    /// address on CUDA, and the address of the buffer object on Metal.
    pub(super) base: *mut u8,
    /// The size of the storage, in elements.
    pub(super) len: usize,
    pub(super) dtype: DType,
}

impl Memory {
    /// A placeholder for a storage that is not locked yet.
    pub(super) const NONE: Self = Self { base: std::ptr::null_mut(), len: 0, dtype: DType::U8 };

    /// Refuses a storage whose dtype is not its tensor's.
    ///
    /// Operators check only the tensor's dtype, but a custom op can replace the storage with one of
    /// another dtype. A GPU kernel that reads several operands as one type would misread it.
    #[inline]
    pub(super) fn check_dtype_of(self, tensor: &Tensor) -> Result<()> {
        if self.dtype == tensor.dtype() { Ok(()) } else { Err(unexpected_dtype(self.dtype)) }
    }

    /// Refuses a layout that reaches past the end of the storage. `Tensor::from_storage` lets safe
    /// code pair a shape with too small a storage.
    #[inline]
    pub(super) fn check_holds(self, layout: &Layout) -> Result<()> {
        if extent(layout).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        let len = self.len;
        Err(Error::Msg(format!(
            "candle-decode: a storage has {len} elements, expected enough for {layout:?}"
        )))
    }
}

/// Refuses a host tensor whose storage is too small for its layout.
///
/// Every kernel's operands get this check when it is called. Use this function for a tensor that
/// candle will read, or that only a later kernel of the same operator will take.
pub(crate) fn check_host_storage(tensor: &Tensor) -> Result<()> {
    match &*tensor.storage_and_layout().0 {
        candle_core::Storage::Cpu(host) => host.read(|memory| memory.check_holds(tensor.layout())),
        _ => Ok(()),
    }
}

/// The error for a storage of the wrong dtype. Operators check their tensors' dtypes first, so only
/// a storage that contradicts its tensor causes it.
#[cold]
pub(crate) fn unexpected_dtype(dtype: DType) -> Error {
    Error::Msg(format!("candle-decode: a storage holds {dtype:?}, expected its tensor's dtype"))
}

#[cold]
pub(super) fn cannot_allocate(operator: &str, dims: &[usize], dtype: DType) -> Error {
    Error::Msg(format!("{operator}: cannot allocate a result of shape {dims:?} in {dtype:?}"))
}

/// The memory of a tensor's locked storage, and the tensor's layout within it.
pub(super) type Operand<'a> = (Memory, &'a Layout);

/// All operands of one call, with their storages locked.
#[derive(Clone, Copy)]
pub(super) struct Locked<'a> {
    pub(super) outputs: &'a [Operand<'a>],
    /// The index of the output that was allocated for this call, if one was. It is contiguous, and
    /// alone in its storage.
    pub(super) new_output: Option<usize>,
    pub(super) inputs: &'a [Operand<'a>],
}

impl<'a> Locked<'a> {
    pub(super) fn with_new_output(output: &'a [Operand<'a>; 1], inputs: &'a [Operand<'a>]) -> Self {
        Self { outputs: output, new_output: Some(0), inputs }
    }
}

/// candle's storage type for one back end.
pub(super) trait Storage: BackendStorage<Device: BackendDevice<Storage = Self>> {
    /// The device of this storage, as tensors name it.
    fn tensor_device(&self) -> candle_core::Device;

    /// Lends the memory to `then`, for reading.
    fn read<R>(&self, then: impl FnOnce(Memory) -> R) -> R;

    /// Lends the memory to `then`, for reading and writing.
    fn write<R>(&mut self, then: impl FnOnce(Memory) -> R) -> R;

    /// Runs `kernels` into a new storage of this shape and dtype.
    ///
    /// # Safety
    /// The inputs are on loan from storages of this type on the device of `self`, and meet the
    /// safety conditions of [`allocate`](super::allocate). The kernels are those of an
    /// [`Allocating`](super::Allocating) operator, and the result's size in bytes fits a `usize`.
    unsafe fn allocate(
        &self,
        kernels: &dyn Kernels,
        (shape, dtype): (&Shape, DType),
        inputs: &[Operand<'_>],
    ) -> Result<Self> {
        let device = self.tensor_device();
        let layout = Layout::contiguous(shape);
        // SAFETY: an `Allocating` operator writes every element before the storage is returned.
        let mut storage = unsafe { self.device().alloc_uninit(shape, dtype) }?;
        if shape.elem_count() > 0 {
            // SAFETY: the caller guarantees that the inputs are on loan and suit the operator. The
            // output is new, so it overlaps none of them, and it is on loan for writing.
            storage.write(|memory| unsafe {
                Self::run(&device, kernels, Locked::with_new_output(&[(memory, &layout)], inputs))
            })?;
        }
        Ok(storage)
    }

    /// Runs `kernels` on this back end. A GPU only queues the work.
    ///
    /// # Safety
    /// The operands are on loan from storages of this type on `device`, the outputs for writing.
    /// They meet the safety conditions of [`write()`](super::write).
    unsafe fn run(
        device: &candle_core::Device,
        kernels: &dyn Kernels,
        operands: Locked<'_>,
    ) -> Result<()>;
}
