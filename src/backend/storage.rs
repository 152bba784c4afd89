//! What the custom ops need from the storage of each back end.

use candle_core::{DType, Error, Layout, Result, Shape};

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

pub(super) type Operand<'a> = (Memory, &'a Layout);

pub(super) trait Storage: Sized {
    /// Lends the memory to `then`, for reading.
    fn read<R>(&self, then: impl FnOnce(Memory) -> R) -> R;

    /// Lends the memory to `then`, for reading and writing.
    fn write<R>(&mut self, then: impl FnOnce(Memory) -> R) -> R;

    /// Runs `operator` into a new storage of this shape and dtype.
    ///
    /// # Safety
    /// The inputs are on loan from storages of this type, on the device of `self`.
    unsafe fn allocate(
        &self,
        operator: &impl Allocating,
        result: (&Shape, DType),
        inputs: &[Operand<'_>],
    ) -> Result<Self>;

    /// # Safety
    /// The operands are on loan from storages of this type on `device`, the outputs for writing. They
    /// are apart as [`Operator::cpu`] says, and no output's layout repeats an element.
    unsafe fn run(
        device: &candle_core::Device,
        operator: &dyn Operator,
        outputs: &[Operand<'_>],
        inputs: &[Operand<'_>],
    ) -> Result<()>;
}
