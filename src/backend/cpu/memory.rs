//! Operands in host memory, and allocation that fails with an error.

use std::borrow::Cow;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Error, Layout, Result, Shape, WithDType};

use super::{unexpected_dtype, with_float};
use crate::backend::Allocating;
use crate::layout::{Rows, extent};
use crate::simd::Float;
use crate::simd::row::Row;

/// Where a storage's elements are. It is valid only while that storage stays locked.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Memory {
    base: *mut u8,
    len: usize,
    dtype: DType,
}

macro_rules! memory_of {
    ($storage:ident, $pointer:ident) => {
        memory_of!($storage, $pointer; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    ($storage:ident, $pointer:ident; $($variant:ident)*) => {{
        let dtype = $storage.dtype();
        match $storage {
            $(CpuStorage::$variant(v) => Memory { base: v.$pointer() as *mut u8, len: v.len(), dtype },)*
        }
    }};
}

impl Memory {
    pub(in crate::backend) fn readable(storage: &CpuStorage) -> Self {
        memory_of!(storage, as_ptr)
    }

    pub(in crate::backend) fn writable(storage: &mut CpuStorage) -> Self {
        memory_of!(storage, as_mut_ptr)
    }
}

/// A view whose elements all lie inside its storage.
pub(crate) struct Operand<'a, const WRITABLE: bool> {
    memory: Memory,
    layout: &'a Layout,
}

pub(crate) type Input<'a> = Operand<'a, false>;
pub(crate) type Output<'a> = Operand<'a, true>;

// SAFETY: an operand only hands out pointers. Whoever follows one argues that no other thread races.
unsafe impl<const WRITABLE: bool> Sync for Operand<'_, WRITABLE> {}

impl<'a, const WRITABLE: bool> Operand<'a, WRITABLE> {
    /// # Safety
    /// `memory` stays valid for `'a`, and nothing outside the operator's call writes it. An output's
    /// is writable, nothing outside the call reads it, and its layout repeats no element.
    #[inline]
    pub(in crate::backend) unsafe fn from_raw(memory: Memory, layout: &'a Layout) -> Result<Self> {
        // `Tensor::from_storage` lets safe code pair a shape with too small a storage.
        if extent(layout).is_none_or(|end| end > memory.len) {
            return Err(Error::Msg(format!(
                "candle-decode: a storage has {} elements, expected enough for {layout:?}",
                memory.len
            )));
        }
        Ok(Self { memory, layout })
    }

    pub(crate) fn layout(&self) -> &'a Layout {
        self.layout
    }

    pub(crate) fn dtype(&self) -> DType {
        self.memory.dtype
    }

    pub(crate) fn expect<T: WithDType>(&self) -> Result<()> {
        if self.dtype() == T::DTYPE { Ok(()) } else { Err(unexpected_dtype(self.dtype())) }
    }
}

impl<'a> Input<'a> {
    pub(in crate::backend) fn new(storage: &'a CpuStorage, layout: &'a Layout) -> Result<Self> {
        // SAFETY: the borrow keeps the storage alive and unwritten.
        unsafe { Self::from_raw(Memory::readable(storage), layout) }
    }

    /// The start of the storage, from which the layout's offsets count.
    pub(crate) fn base(&self) -> *const u8 {
        self.memory.base
    }

    /// Row `index` along the last dimension.
    ///
    /// # Safety
    /// The input is apart from every output of the call.
    pub(crate) unsafe fn row<T: Float + WithDType>(&self, index: usize) -> Row<'_, T> {
        assert_eq!(self.dtype(), T::DTYPE);
        let rows = Rows::new(self.layout);
        // SAFETY: the row lies in a storage of `T`, and nothing writes it.
        unsafe {
            Row::from_raw(self.base().cast::<T>().add(rows.offset(index)), rows.len, rows.stride)
        }
    }
}

impl Output<'_> {
    /// The start of the storage, from which the layout's offsets count.
    pub(crate) fn base(&self) -> *mut u8 {
        self.memory.base
    }
}

/// Runs `operator` into a new storage, which is not zeroed first.
pub(in crate::backend) fn run_allocating(
    operator: &impl Allocating,
    inputs: &[Input<'_>],
) -> Result<(CpuStorage, Shape)> {
    let like = inputs[0].layout;
    let (shape, dtype) = operator.result(like.shape(), inputs[0].dtype());
    let layout = match like.start_offset() == 0 && like.is_contiguous() && *like.shape() == shape {
        true => Cow::Borrowed(like),
        false => Cow::Owned(Layout::contiguous(&shape)),
    };
    let storage = match dtype {
        DType::U32 => fill::<u32>(operator, &layout, inputs),
        float => with_float!(float, T => fill::<T>(operator, &layout, inputs)),
    };
    Ok((storage?, shape))
}

fn fill<T: WithDType>(
    operator: &impl Allocating,
    layout: &Layout,
    inputs: &[Input<'_>],
) -> Result<CpuStorage> {
    let len = layout.shape().elem_count();
    let mut values = Vec::<T>::new();
    if values.try_reserve_exact(len).is_err() {
        return Err(Error::Msg(format!(
            "{}: cannot allocate a result of shape {:?} in {:?}",
            operator.name(),
            layout.dims(),
            T::DTYPE
        )));
    }
    if len > 0 {
        let memory = Memory { base: values.as_mut_ptr().cast(), len, dtype: T::DTYPE };
        // SAFETY: the capacity is ours alone, and a contiguous layout repeats no element.
        let output = unsafe { Output::from_raw(memory, layout) }?;
        operator.cpu(&[output], inputs)?;
        // SAFETY: an `Allocating` operator has written all `len` elements.
        unsafe { values.set_len(len) };
    }
    Ok(T::to_cpu_storage_owned(values))
}

/// `len` zeros, or `None` if memory is short. The system commits their pages when they are written.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Option<Vec<T>> {
    let layout = std::alloc::Layout::array::<T>(len).ok()?;
    if layout.size() == 0 {
        return Some((0..len).map(|_| T::zeroed()).collect());
    }
    // SAFETY: the size is not zero.
    let first = unsafe { std::alloc::alloc_zeroed(layout) }.cast::<T>();
    // SAFETY: the global allocator gave this layout of `len` elements, and zeros are a valid `T`.
    (!first.is_null()).then(|| unsafe { Vec::from_raw_parts(first, len, len) })
}
