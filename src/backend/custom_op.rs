//! candle's custom-op traits, implemented once for every [`Operator`] and back end.
//!
//! candle holds a storage's lock for as long as a custom op runs on it. A call with several
//! operands therefore nests ops, in the order of the storages' addresses: each op notes its
//! storage's memory and applies the next, and the innermost runs the kernel with all locks held.
//! [`NewTensor`] does this for a new result, and [`Lock`] for existing outputs.

use std::cell::{Cell, RefCell};

use candle_core::backend::BackendStorage;
use candle_core::{CustomOp1, CustomOp2, DType, Error, InplaceOp1, Layout, Result, Shape, Tensor};

use super::sharing::storage_address;
use super::storage::{Memory, Operands, Storage, cannot_allocate};
use super::{Allocating, Operator};

/// Expands `$method!(name, storage type)` for each back end that is compiled in.
macro_rules! for_each_back_end {
    ($method:ident) => {
        $method!(cpu_fwd, candle_core::CpuStorage);
        #[cfg(feature = "cuda")]
        $method!(cuda_fwd, candle_core::CudaStorage);
        #[cfg(feature = "metal")]
        $method!(metal_fwd, candle_core::MetalStorage);
    };
}

/// The error with which an op that only holds a read lock returns to candle.
///
/// The only public way to take candle's recursive read lock is an op that returns a tensor. An op
/// that has no tensor to return leaves its real outcome in a cell, and gives candle this error,
/// which no user sees.
struct NoTensor;

impl std::fmt::Display for NoTensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("candle-decode: this op only holds a lock")
    }
}

fn no_tensor<T>() -> Result<T> {
    Err(Error::Wrapped(Box::new(NoTensor)))
}

/// Runs `operator` into a new tensor. Asking for its gradient is an error.
///
/// Each input is locked by a custom op of its own. The ops nest in the order of the storages'
/// addresses, since any other order could deadlock with a writer.
///
/// # Safety
/// The inputs are on one device, and have the shapes and dtypes that the operator documents. None is
/// empty unless the result is, or the operator allows it.
pub(crate) unsafe fn allocate<const N: usize>(
    operator: &impl Allocating,
    inputs: [&Tensor; N],
) -> Result<Tensor> {
    let mut order: [_; N] = std::array::from_fn(|index| (storage_address(inputs[index]), index));
    order.sort_unstable();
    let memory = [const { Cell::new(Memory::NONE) }; N];
    let result =
        NewTensor { operator, inputs, memory: &memory, pending: &order, made: Cell::new(None) }
            .make()?;
    without_gradient(result, &inputs, operator.name())
}

/// Like [`allocate`], for an operator that also writes existing tensors. Its kernel gets the new
/// tensor as the first output, followed by `outputs`.
///
/// # Safety
/// The tensors meet the conditions of [`write()`], and the result is not empty. Use this only on a
/// GPU: on the CPU, candle aborts when memory is short.
pub(crate) unsafe fn allocate_and_write(
    operator: &impl Allocating,
    outputs: &[&Tensor],
    inputs: &[&Tensor],
) -> Result<Tensor> {
    let (shape, dtype) = operator.result(inputs[0].shape(), inputs[0].dtype());
    check_size(operator, &shape, dtype)?;
    // SAFETY: an `Allocating` operator writes every element before the tensor is returned.
    let result = unsafe { Tensor::empty(shape, dtype, inputs[0].device()) }?;
    let outputs = [&[&result], outputs].concat();
    // SAFETY: the caller guarantees the conditions of `write` for its own tensors. The first output
    // was just allocated on their device, so it is new and overlaps none of them.
    unsafe { lock_and_run(operator, &outputs, 1, inputs) }?;
    without_gradient(result, inputs, operator.name())
}

/// Refuses a result whose size in bytes overflows. cudarc multiplies without a check, so it would
/// return a short buffer that claims the whole length.
#[inline]
fn check_size(operator: &impl Allocating, shape: &Shape, dtype: DType) -> Result<()> {
    match shape.elem_count().checked_mul(dtype.size_in_bytes()) {
        Some(_) => Ok(()),
        None => Err(cannot_allocate(operator.name(), shape.dims(), dtype)),
    }
}

/// Returns `result`. If any input tracks gradients, it returns a copy whose `backward` fails with
/// the operator's name.
#[inline]
fn without_gradient(result: Tensor, inputs: &[&Tensor], name: &'static str) -> Result<Tensor> {
    match inputs.iter().find(|input| input.track_op()) {
        Some(tracked) => tracked.apply_op2(&result, NoGradient(name)),
        None => Ok(result),
    }
}

/// One of the nested ops of [`allocate`]. It locks the first pending input for reading.
struct NewTensor<'a, O, const N: usize> {
    operator: &'a O,
    inputs: [&'a Tensor; N],
    /// The memory of each input, which is filled in when its lock is taken.
    memory: &'a [Cell<Memory>; N],
    /// The inputs that are not locked yet, as sorted pairs of storage address and input index.
    /// There is at least one.
    pending: &'a [(usize, usize)],
    /// The result, if a nested op has already made it.
    made: Cell<Option<Tensor>>,
}

impl<O: Allocating, const N: usize> NewTensor<'_, O, N> {
    /// Applies this op to the first pending input, and returns the operator's result.
    fn make(self) -> Result<Tensor> {
        let outcome = self.inputs[self.pending[0].1].apply_op1_no_bwd(&self);
        self.made.take().map_or(outcome, Ok)
    }

    /// Runs while candle holds the lock of `storage`. It nests the op for the next input, or runs
    /// the kernel if this input was the last.
    fn forward<S: Storage>(&self, storage: &S) -> Result<(S, Shape)> {
        storage.read(|memory| {
            memory.check_dtype_of(self.inputs[self.pending[0].1])?;
            self.memory[self.pending[0].1].set(memory);
            if let pending @ [_, ..] = &self.pending[1..] {
                self.made.set(Some(Self { pending, made: Cell::new(None), ..*self }.make()?));
                return no_tensor();
            }
            let inputs: [_; N] = std::array::from_fn(|index| {
                (self.memory[index].get(), self.inputs[index].layout())
            });
            let (shape, dtype) = self.operator.result(self.inputs[0].shape(), inputs[0].0.dtype);
            check_size(self.operator, &shape, dtype)?;
            // SAFETY: each input's memory was lent to a `forward` that is still on the stack,
            // inside the op that locks its storage. The result's size was just checked, and the
            // caller of `allocate` guarantees the inputs' device, shapes and dtypes.
            let storage = unsafe { storage.allocate(self.operator, (&shape, dtype), &inputs) }?;
            Ok((storage, shape))
        })
    }
}

macro_rules! make_tensor {
    ($name:ident, $storage:ty) => {
        fn $name(&self, storage: &$storage, _: &Layout) -> Result<($storage, Shape)> {
            self.forward(storage)
        }
    };
}

impl<O: Allocating, const N: usize> CustomOp1 for NewTensor<'_, O, N> {
    fn name(&self) -> &'static str {
        self.operator.name()
    }

    for_each_back_end!(make_tensor);
}

/// An op that returns a copy of its second input. Its first input tracks gradients, so `backward`
/// reaches this op and fails with the name that it holds.
struct NoGradient(&'static str);

macro_rules! pass_on {
    ($name:ident, $storage:ty) => {
        fn $name(
            &self,
            _: &$storage,
            _: &Layout,
            result: &$storage,
            layout: &Layout,
        ) -> Result<($storage, Shape)> {
            Ok((result.try_clone(layout)?, layout.shape().clone()))
        }
    };
}

impl CustomOp2 for NoGradient {
    fn name(&self) -> &'static str {
        self.0
    }

    for_each_back_end!(pass_on);
}

/// Runs `operator` into existing tensors, any of which may share storage.
///
/// # Safety
/// All tensors are on one device and not empty, and have the shapes and dtypes that the operator
/// documents. No output repeats an element. Outputs are apart from each other, and an input is apart
/// from each output unless the operator allows the very same view. Kernels race on memory otherwise.
pub(crate) unsafe fn write(
    operator: &dyn Operator,
    outputs: &[&Tensor],
    inputs: &[&Tensor],
) -> Result<()> {
    // SAFETY: `lock_and_run` has the conditions of this function, and no output is marked as new.
    unsafe { lock_and_run(operator, outputs, 0, inputs) }
}

/// Locks the storages of all operands, and runs `operator` on them.
///
/// candle's in-place traits give one mutable tensor, and refuse most operands that share storage.
/// So each distinct storage is locked by a custom op of its own. The ops nest in candle's lock
/// order, and the innermost runs the kernel.
///
/// # Safety
/// The tensors meet the conditions of [`write()`], and the first `new_outputs` outputs were
/// allocated for this call.
unsafe fn lock_and_run(
    operator: &dyn Operator,
    outputs: &[&Tensor],
    new_outputs: usize,
    inputs: &[&Tensor],
) -> Result<()> {
    let tensors = outputs.iter().chain(inputs).enumerate();
    let mut order: Vec<_> = tensors.map(|(index, t)| (storage_address(t), index)).collect();
    order.sort_unstable();
    let memory = RefCell::new(vec![None; order.len()]);
    let call = Call { operator, outputs, new_outputs, inputs, memory, has_run: Cell::new(false) };
    Lock { call: &call, pending: &order }.take()
}

/// The state that all nested ops of one [`lock_and_run`] share.
struct Call<'a> {
    operator: &'a dyn Operator,
    outputs: &'a [&'a Tensor],
    new_outputs: usize,
    inputs: &'a [&'a Tensor],
    /// The memory of each operand, which is filled in when its lock is taken. Operands are indexed
    /// with the outputs first, and then the inputs.
    memory: RefCell<Vec<Option<Memory>>>,
    /// Whether the kernel has run without an error.
    has_run: Cell<bool>,
}

/// One of the nested ops of [`lock_and_run`]. It locks the storage of the first pending operand.
struct Lock<'a> {
    call: &'a Call<'a>,
    /// The operands that are not locked yet, as sorted pairs of storage address and operand index.
    /// There is at least one. Among the operands of one storage the outputs come first, so a
    /// storage is locked for writing if any output uses it.
    pending: &'a [(usize, usize)],
}

impl Lock<'_> {
    /// Applies this op to the first pending operand: in place to an output, and otherwise as an op
    /// that only reads.
    fn take(&self) -> Result<()> {
        let Call { outputs, inputs, .. } = self.call;
        let (_, index) = self.pending[0];
        match index.checked_sub(outputs.len()) {
            None => outputs[index].inplace_op1(self),
            Some(input) => match inputs[input].apply_op1_no_bwd(self) {
                // Once the kernel has run, the error is only `NoTensor`.
                Err(error) if !self.call.has_run.get() => Err(error),
                _ => Ok(()),
            },
        }
    }

    /// Runs while candle holds the storage's lock. It notes `memory` for every operand in that
    /// storage, then takes the next lock, or runs the kernel if none is left.
    fn hold<S: Storage>(&self, memory: Memory) -> Result<()> {
        let call = self.call;
        let user_count = self.pending.partition_point(|user| user.0 == self.pending[0].0);
        let (users, pending) = self.pending.split_at(user_count);
        for &(_, index) in users {
            let input = || &call.inputs[index - call.outputs.len()];
            memory.check_dtype_of(call.outputs.get(index).unwrap_or_else(input))?;
            call.memory.borrow_mut()[index] = Some(memory);
        }
        if !pending.is_empty() {
            return Lock { call, pending }.take();
        }
        let layouts = call.outputs.iter().chain(call.inputs).map(|tensor| tensor.layout());
        let operands: Vec<_> = call.memory.take().into_iter().flatten().zip(layouts).collect();
        let (outputs, inputs) = operands.split_at(call.outputs.len());
        let operands = Operands { outputs, new_outputs: call.new_outputs, inputs };
        // SAFETY: each operand's memory was lent to a `hold` that is still on the stack, inside the
        // op that locks its storage, and for writing if an output uses it. The caller of
        // `lock_and_run` guarantees the devices, shapes, dtypes and absence of overlap.
        unsafe { S::run(call.outputs[0].device(), call.operator, operands) }?;
        call.has_run.set(true);
        Ok(())
    }
}

macro_rules! hold_for_writing {
    ($name:ident, $storage:ty) => {
        fn $name(&self, storage: &mut $storage, _: &Layout) -> Result<()> {
            storage.write(|memory| self.hold::<$storage>(memory))
        }
    };
}

impl InplaceOp1 for Lock<'_> {
    fn name(&self) -> &'static str {
        self.call.operator.name()
    }

    for_each_back_end!(hold_for_writing);
}

macro_rules! hold_for_reading {
    ($name:ident, $storage:ty) => {
        fn $name(&self, storage: &$storage, _: &Layout) -> Result<($storage, Shape)> {
            storage.read(|memory| self.hold::<$storage>(memory)).and_then(|()| no_tensor())
        }
    };
}

impl CustomOp1 for Lock<'_> {
    fn name(&self) -> &'static str {
        self.call.operator.name()
    }

    for_each_back_end!(hold_for_reading);
}
