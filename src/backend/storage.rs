//! What the custom ops need from the storage of each back end.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{DType, Error, Layout, Result, Shape, Tensor};

use super::{Allocating, Operator};
use crate::layout::extent;

/// Where a storage's elements are. It is valid only while that storage stays locked.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    /// Only the back end that made it knows what this points to.
    pub(super) base: *mut u8,
    pub(super) len: usize,
    pub(super) dtype: DType,
}

impl Memory {
    pub(super) const NONE: Self = Self { base: std::ptr::null_mut(), len: 0, dtype: DType::U8 };

    /// A custom op can replace a tensor's storage with one of another dtype, while operators check the
    /// tensor's, and a GPU kernel reads several operands as one type.
    #[inline]
    pub(super) fn check_dtype_of(self, tensor: &Tensor) -> Result<()> {
        if self.dtype == tensor.dtype() { Ok(()) } else { Err(unexpected_dtype(self.dtype)) }
    }

    /// `Tensor::from_storage` lets safe code pair a shape with too small a storage.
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

/// Refuses a host tensor whose storage is too small, as each kernel's call does for its own operands.
///
/// This is for a tensor that candle will read, or that only a later kernel of the call will meet.
pub(crate) fn check_host_storage(tensor: &Tensor) -> Result<()> {
    match &*tensor.storage_and_layout().0 {
        candle_core::Storage::Cpu(host) => host.read(|memory| memory.check_holds(tensor.layout())),
        _ => Ok(()),
    }
}

/// Operators check dtypes first, so only a storage that contradicts its tensor gets here.
#[cold]
pub(crate) fn unexpected_dtype(dtype: DType) -> Error {
    Error::Msg(format!("candle-decode: a storage holds {dtype:?}, expected its tensor's dtype"))
}

#[cold]
pub(super) fn cannot_allocate(operator: &str, dims: &[usize], dtype: DType) -> Error {
    Error::Msg(format!("{operator}: cannot allocate a result of shape {dims:?} in {dtype:?}"))
}

pub(super) type Operand<'a> = (Memory, &'a Layout);

#[derive(Clone, Copy)]
pub(super) struct Operands<'a> {
    pub(super) outputs: &'a [Operand<'a>],
    /// This many outputs, from the first on, were allocated for the call. Each is contiguous, and
    /// alone in its storage.
    pub(super) new_outputs: usize,
    pub(super) inputs: &'a [Operand<'a>],
}

impl<'a> Operands<'a> {
    pub(super) fn with_new_output(output: &'a [Operand<'a>; 1], inputs: &'a [Operand<'a>]) -> Self {
        Self { outputs: output, new_outputs: 1, inputs }
    }
}

pub(super) trait Storage: BackendStorage<Device: BackendDevice<Storage = Self>> {
    /// The device of this storage, as tensors name it.
    fn tensor_device(&self) -> candle_core::Device;

    /// Lends the memory to `then`, for reading.
    fn read<R>(&self, then: impl FnOnce(Memory) -> R) -> R;

    /// Lends the memory to `then`, for reading and writing.
    fn write<R>(&mut self, then: impl FnOnce(Memory) -> R) -> R;

    /// Runs `operator` into a new storage of this shape and dtype.
    ///
    /// # Safety
    /// The inputs are on loan from storages of this type, on the device of `self`, and are what
    /// [`allocate`](super::allocate) requires. The result's size in bytes fits a `usize`.
    unsafe fn allocate(
        &self,
        operator: &impl Allocating,
        (shape, dtype): (&Shape, DType),
        inputs: &[Operand<'_>],
    ) -> Result<Self> {
        let (device, layout) = (self.tensor_device(), Layout::contiguous(shape));
        // SAFETY: an `Allocating` operator writes all of it before it is returned.
        let mut storage = unsafe { self.device().alloc_uninit(shape, dtype) }?;
        if shape.elem_count() > 0 {
            // SAFETY: the caller's promise about the inputs, and the output is new.
            storage.write(|memory| unsafe {
                Self::run(
                    &device,
                    operator,
                    Operands::with_new_output(&[(memory, &layout)], inputs),
                )
            })?;
        }
        Ok(storage)
    }

    /// # Safety
    /// The operands are on loan from storages of this type on `device`, the outputs for writing. They
    /// are what [`write()`](super::write) requires.
    unsafe fn run(
        device: &candle_core::Device,
        operator: &dyn Operator,
        operands: Operands<'_>,
    ) -> Result<()>;
}
