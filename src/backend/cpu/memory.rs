//! Locked in host memory, and allocation that returns an error where candle's would abort.
//!
//! A CPU kernel gets its operands as [`Input`] and [`Output`] views, which have been checked to lie
//! inside their storages.

use std::borrow::Cow;
use std::marker::PhantomData;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Device, Error, Layout, Result, Shape, Tensor, WithDType};
use half::{bf16, f16};

use super::with_float;
use crate::backend::call::Kernels;
use crate::backend::device::run_in_host_memory;
use crate::backend::storage::{
    Locked, Memory, Operand, Storage, cannot_allocate, unexpected_dtype,
};
use crate::layout::Rows;
use crate::simd::Float;
use crate::simd::e4m3::E4m3;
use crate::simd::row::{Row, RowMut};

/// A type in which a KV cache stores its elements.
///
/// # Safety
/// A storage of the dtype `STORED_AS` holds values of this type.
pub(crate) unsafe trait Stored: Float {
    const STORED_AS: DType;
}

macro_rules! impl_stored {
    ($($type:ty: $dtype:ident),*) => {$(
        // SAFETY: the floats are candle's own types, and its FP8 is one byte with the fields of `E4m3`.
        unsafe impl Stored for $type {
            const STORED_AS: DType = DType::$dtype;
        }
    )*};
}
impl_stored!(f32: F32, f16: F16, bf16: BF16, E4m3: F8E4M3);

/// A view whose elements all lie inside its storage, which stays locked while the view exists.
pub(crate) struct View<'a, const WRITABLE: bool> {
    memory: Memory,
    layout: &'a Layout,
    is_new: bool,
}

/// A view that a kernel only reads.
pub(crate) type Input<'a> = View<'a, false>;
/// A view that a kernel writes. Its layout repeats no element, and nothing outside the operator's
/// call touches its storage.
pub(crate) type Output<'a> = View<'a, true>;

/// An output that was allocated for this call. It is contiguous, and no input is in its storage.
pub(crate) struct NewOutput<'a>(Output<'a>);

impl<'a> std::ops::Deref for NewOutput<'a> {
    type Target = Output<'a>;

    fn deref(&self) -> &Output<'a> {
        &self.0
    }
}

// SAFETY: a view's safe methods hand out only raw pointers. Code that reads or writes the elements
// is `unsafe`, and must itself rule out races with other threads.
unsafe impl<const WRITABLE: bool> Sync for View<'_, WRITABLE> {}

impl<'a, const WRITABLE: bool> View<'a, WRITABLE> {
    pub(crate) fn layout(&self) -> &'a Layout {
        self.layout
    }

    pub(crate) fn dtype(&self) -> DType {
        self.memory.dtype
    }

    /// Refuses a storage whose elements are not of type `T`.
    pub(crate) fn expect<T: WithDType>(&self) -> Result<()> {
        if self.dtype() == T::DTYPE { Ok(()) } else { Err(unexpected_dtype(self.dtype())) }
    }
}

impl Input<'_> {
    /// The start of the storage, from which the layout's offsets count.
    pub(crate) fn base(&self) -> *const u8 {
        self.memory.base
    }

    /// Row `index` along the last dimension.
    ///
    /// # Safety
    /// The input is apart from every output of the call.
    pub(crate) unsafe fn row<T: Float + WithDType>(&self, index: usize) -> Row<'_, T> {
        // SAFETY: the caller guarantees that the input overlaps no output, as `rows` requires.
        unsafe { self.rows() }.get(index)
    }

    /// The rows along the last dimension.
    ///
    /// # Safety
    /// The input is apart from every output of the call.
    pub(crate) unsafe fn rows<T: Float + WithDType>(&self) -> InputRows<'_, T> {
        assert_eq!(self.dtype(), T::DTYPE);
        InputRows { input: self, rows: Rows::new(self.layout), element: PhantomData }
    }

    /// The whole storage, into which the layout's offsets count.
    ///
    /// # Safety
    /// No output of the call is in this storage.
    pub(crate) unsafe fn storage<T: WithDType>(&self) -> &[T] {
        assert_eq!(self.dtype(), T::DTYPE);
        // SAFETY: the memory is a vector of `T`, which stays locked and which nothing writes.
        unsafe { std::slice::from_raw_parts(self.base().cast(), self.memory.len) }
    }

    /// Like [`Self::storage`], for the element types of a cache, which include FP8.
    ///
    /// # Safety
    /// No output of the call is in this storage.
    pub(crate) unsafe fn stored<T: Stored>(&self) -> &[T] {
        assert_eq!(self.dtype(), T::STORED_AS);
        // SAFETY: the memory holds values of `T`, stays locked, and is not written.
        unsafe { std::slice::from_raw_parts(self.base().cast(), self.memory.len) }
    }
}

/// The rows of an input that holds `T`, and that nothing writes.
pub(crate) struct InputRows<'a, T> {
    input: &'a Input<'a>,
    rows: Rows<'a>,
    element: PhantomData<T>,
}

impl<'a, T: Float> InputRows<'a, T> {
    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> Row<'a, T> {
        let first = self.input.base().cast::<T>();
        let Rows { len, stride, .. } = self.rows;
        // SAFETY: `offset` checks the index, and the layout lies inside a storage of `T`.
        unsafe { Row::from_raw(first.add(self.rows.offset(index)), len, stride) }
    }
}

impl<'a> Output<'a> {
    /// Returns this output as a [`NewOutput`], or an error if it was not allocated for this call.
    pub(crate) fn as_new(&self) -> Result<NewOutput<'a>> {
        match self.is_new {
            true => Ok(NewOutput(Self { ..*self })),
            false => Err(Error::msg("candle-decode: an output may be aliased, expected a new one")),
        }
    }

    /// The start of the storage, from which the layout's offsets count.
    pub(crate) fn base(&self) -> *mut u8 {
        self.memory.base
    }

    /// Returns `len` elements from index `start` on. The output must fill its storage in order, as
    /// a new tensor does.
    ///
    /// # Safety
    /// No other thread touches those elements, and no input of the call is in this storage.
    #[inline(always)]
    pub(crate) unsafe fn elements<T: Float + WithDType>(
        &self,
        start: usize,
        len: usize,
    ) -> RowMut<'_, T> {
        assert!(
            self.dtype() == T::DTYPE && start <= self.memory.len && len <= self.memory.len - start
        );
        // SAFETY: the assertion shows that the elements lie in a storage of `T`, and the caller
        // guarantees exclusive access to them.
        unsafe { RowMut::from_raw(self.base().cast::<T>().add(start), len, 1) }
    }
}

/// Checks that each operand lies inside its storage, and returns their views. The one at the index
/// `new` is marked as new.
#[inline]
fn views<'a, const WRITABLE: bool>(
    operands: &'a [Operand<'a>],
    new: Option<usize>,
) -> Result<impl Iterator<Item = View<'a, WRITABLE>>> {
    operands.iter().try_for_each(|(memory, layout)| memory.check_holds(layout))?;
    let operands = operands.iter().enumerate();
    Ok(operands.map(move |(index, &(memory, layout))| View {
        memory,
        layout,
        is_new: new == Some(index),
    }))
}

#[inline]
pub(in crate::backend) fn output_views(
    operands: Locked<'_>,
) -> Result<impl Iterator<Item = Output<'_>>> {
    views(operands.outputs, operands.new_output)
}

#[inline]
pub(in crate::backend) fn input_views(
    operands: Locked<'_>,
) -> Result<impl Iterator<Item = Input<'_>>> {
    views(operands.inputs, None)
}

/// The [`Memory`] of a `CpuStorage` of any dtype. `$pointer` is `as_ptr` or `as_mut_ptr`.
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

impl Storage for CpuStorage {
    fn tensor_device(&self) -> Device {
        Device::Cpu
    }

    fn read<R>(&self, then: impl FnOnce(Memory) -> R) -> R {
        then(memory_of!(self, as_ptr))
    }

    fn write<R>(&mut self, then: impl FnOnce(Memory) -> R) -> R {
        then(memory_of!(self, as_mut_ptr))
    }

    unsafe fn allocate(
        &self,
        kernels: &dyn Kernels,
        (shape, dtype): (&Shape, DType),
        inputs: &[Operand<'_>],
    ) -> Result<Self> {
        // Borrowing the first input's layout saves the allocations of a new one.
        let (_, like) = inputs[0];
        let is_result_layout =
            like.start_offset() == 0 && like.is_contiguous() && like.shape() == shape;
        let layout = match is_result_layout {
            true => Cow::Borrowed(like),
            false => Cow::Owned(Layout::contiguous(shape)),
        };
        // SAFETY: the caller guarantees that the inputs are on loan and suit the operator, and
        // either choice of `layout` is contiguous from offset 0.
        unsafe {
            match dtype {
                DType::U32 => fill::<u32>(kernels, &layout, inputs),
                float => with_float!(float, T => fill::<T>(kernels, &layout, inputs)),
            }
        }
    }

    #[inline]
    unsafe fn run(_: &Device, kernels: &dyn Kernels, operands: Locked<'_>) -> Result<()> {
        // SAFETY: the caller guarantees the conditions of this method, for storages in host memory.
        unsafe { run_in_host_memory(kernels, operands) }
    }
}

/// Runs `kernels` into a new storage, which is not zeroed first.
///
/// # Safety
/// The conditions of [`Storage::allocate`] hold, and `layout` is contiguous from offset 0.
unsafe fn fill<T: WithDType>(
    kernels: &dyn Kernels,
    layout: &Layout,
    inputs: &[Operand<'_>],
) -> Result<CpuStorage> {
    let len = layout.shape().elem_count();
    let mut values = Vec::<T>::new();
    if values.try_reserve_exact(len).is_err() {
        return Err(cannot_allocate(kernels.name(), layout.dims(), T::DTYPE));
    }
    if len > 0 {
        let memory = Memory { base: values.as_mut_ptr().cast(), len, dtype: T::DTYPE };
        // SAFETY: the caller vouches for the inputs, and nothing else can reach the vector's
        // memory. An `Allocating` operator that succeeds has written all `len` elements.
        unsafe {
            CpuStorage::run(
                &Device::Cpu,
                kernels,
                Locked::with_new_output(&[(memory, layout)], inputs),
            )?;
            values.set_len(len);
        }
    }
    Ok(T::to_cpu_storage_owned(values))
}

/// Whether the system would now grant this many elements in one allocation. Ask before candle
/// allocates, since candle aborts if the system refuses.
pub(crate) fn fits_in_memory<T>(len: usize) -> bool {
    let mut trial = Vec::<T>::new();
    let fits = trial.try_reserve_exact(len).is_ok();
    // The optimiser would drop an allocation that nothing uses, and assume that it succeeds.
    std::hint::black_box(trial);
    fits
}

/// Returns `len` zeros, or `None` if memory is short. The system commits the memory only when it is
/// written.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Option<Vec<T>> {
    // SAFETY: `Zeroable` guarantees that zero bits are a valid `T`.
    unsafe { zero_bits(len) }
}

/// Like [`zeroed`], for a type that does not implement `Zeroable`.
///
/// # Safety
/// Zero bits are a valid `T`.
unsafe fn zero_bits<T>(len: usize) -> Option<Vec<T>> {
    let layout = std::alloc::Layout::array::<T>(len).ok()?;
    if layout.size() == 0 {
        // SAFETY: the caller guarantees that zero bits are a valid `T`.
        return Some((0..len).map(|_| unsafe { std::mem::zeroed() }).collect());
    }
    // SAFETY: the size is not zero.
    let first = unsafe { std::alloc::alloc_zeroed(layout) }.cast::<T>();
    // SAFETY: the global allocator gave this layout of `len` elements, and zeros are a valid `T`.
    (!first.is_null()).then(|| unsafe { Vec::from_raw_parts(first, len, len) })
}

/// Like [`zeroed`], but returns a tensor in one of a cache's dtypes, whose first element lies at a
/// multiple of `alignment` bytes.
pub(crate) fn aligned_zeros(len: usize, dtype: DType, alignment: usize) -> Result<Tensor> {
    /// The first argument is a variant of `CpuStorage`. It serves only to infer `T`, because candle
    /// does not export its FP8 element type.
    fn of<T: WithDType>(
        _: fn(Vec<T>) -> CpuStorage,
        len: usize,
        alignment: usize,
    ) -> Result<Tensor> {
        let padded = len + alignment / size_of::<T>();
        // SAFETY: the elements of a `CpuStorage` are plain numbers, for which zero bits are valid.
        let zeros = unsafe { zero_bits::<T>(padded) }.ok_or_else(|| Error::msg("out of memory"))?;
        let skipped = zeros.as_ptr().addr().wrapping_neg() % alignment / size_of::<T>();
        Tensor::from_vec(zeros, padded, &Device::Cpu)?.narrow(0, skipped, len)
    }
    match dtype {
        DType::F32 => of(CpuStorage::F32, len, alignment),
        DType::F16 => of(CpuStorage::F16, len, alignment),
        DType::BF16 => of(CpuStorage::BF16, len, alignment),
        DType::F8E4M3 => of(CpuStorage::F8E4M3, len, alignment),
        other => Err(unexpected_dtype(other)),
    }
}
