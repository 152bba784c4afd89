//! candle's custom-op traits, implemented once for every operator and back end.
//!
//! candle holds a storage's lock for as long as a custom op runs on it. A call with several
//! operands therefore nests ops, in the order of the storages' addresses: each op notes its
//! storage's memory and applies the next, and the innermost runs the kernel with all locks held.
//! [`NewTensor`] does this for a new result, and [`Lock`] for existing outputs.

use std::cell::{Cell, RefCell};

use candle_core::backend::BackendStorage;
use candle_core::{CustomOp1, CustomOp2, DType, Error, InplaceOp1, Layout, Result, Shape, Tensor};

use super::call::Kernels;
use super::sharing::storage_address;
use super::stack_list::with_list;
use super::storage::{Locked, Memory, Operand, Storage, cannot_allocate};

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

/// The operands of one call, while their locks are being taken. They are indexed with the outputs
/// first, and then the inputs.
struct Locking<'a, 'list> {
    kernels: &'a dyn Kernels,
    outputs: &'a [&'a Tensor],
    inputs: &'a [&'a Tensor],
    /// Each operand's memory is filled in when its lock is taken.
    operands: RefCell<&'list mut [Operand<'a>]>,
}

/// An operand's storage address and its index. Sorting these gives the order of the locks.
type LockKey = (usize, usize);

impl<'a> Locking<'a, '_> {
    /// Lends `then` the operands, none of which is locked yet, and the order in which to lock them.
    #[inline]
    fn begin<R>(
        kernels: &'a dyn Kernels,
        outputs: &'a [&'a Tensor],
        inputs: &'a [&'a Tensor],
        then: impl FnOnce(&Locking<'a, '_>, &[LockKey]) -> R,
    ) -> R {
        let count = outputs.len() + inputs.len();
        let first = outputs.first().unwrap_or_else(|| &inputs[0]);
        with_list(count, (0, 0), |order| {
            with_list(count, (Memory::NONE, first.layout()), |operands| {
                for (index, tensor) in outputs.iter().chain(inputs).enumerate() {
                    order[index] = (storage_address(tensor), index);
                    operands[index] = (Memory::NONE, tensor.layout());
                }
                order.sort_unstable();
                then(&Locking { kernels, outputs, inputs, operands: RefCell::new(operands) }, order)
            })
        })
    }

    fn tensor(&self, index: usize) -> &'a Tensor {
        self.outputs.get(index).unwrap_or_else(|| &self.inputs[index - self.outputs.len()])
    }

    /// Notes the memory of an operand whose storage has just been locked.
    #[inline]
    fn note(&self, index: usize, memory: Memory) -> Result<()> {
        memory.check_dtype_of(self.tensor(index))?;
        self.operands.borrow_mut()[index].0 = memory;
        Ok(())
    }
}

/// Runs `kernels` into a new tensor, whose shape and dtype `result` gives.
///
/// Each input is locked by a custom op of its own. The ops nest in the order of the storages'
/// addresses, since any other order could deadlock with a writer.
///
/// # Safety
/// The inputs meet the conditions of [`super::allocate`]. The kernels are those of an
/// [`Allocating`](super::Allocating) operator with one output, and `result` is that operator's.
pub(super) unsafe fn allocate(
    kernels: &dyn Kernels,
    result: &dyn Fn() -> (Shape, DType),
    inputs: &[&Tensor],
) -> Result<Tensor> {
    let made = Locking::begin(kernels, &[], inputs, |call, pending| {
        NewTensor { call, result, pending, made: Cell::new(None) }.make()
    });
    without_gradient(made?, inputs, kernels.name())
}

/// Refuses a result whose size in bytes overflows. cudarc multiplies without a check, so it would
/// return a short buffer that claims the whole length.
#[inline]
pub(super) fn check_size(operator: &str, shape: &Shape, dtype: DType) -> Result<()> {
    match shape.elem_count().checked_mul(dtype.size_in_bytes()) {
        Some(_) => Ok(()),
        None => Err(cannot_allocate(operator, shape.dims(), dtype)),
    }
}

/// Returns `result`. If any input tracks gradients, it returns a copy whose `backward` fails with
/// the operator's name.
#[inline]
pub(super) fn without_gradient(
    result: Tensor,
    inputs: &[&Tensor],
    name: &'static str,
) -> Result<Tensor> {
    match inputs.iter().find(|input| input.track_op()) {
        Some(tracked) => tracked.apply_op2(&result, NoGradient(name)),
        None => Ok(result),
    }
}

/// One of the nested ops of [`allocate`]. It locks the first pending input for reading.
struct NewTensor<'op, 'a, 'list> {
    call: &'op Locking<'a, 'list>,
    result: &'op dyn Fn() -> (Shape, DType),
    /// The inputs that are not locked yet, in order. There is at least one.
    pending: &'op [LockKey],
    /// The result, if a nested op has already made it.
    made: Cell<Option<Tensor>>,
}

impl NewTensor<'_, '_, '_> {
    /// Applies this op to the first pending input, and returns the operator's result.
    fn make(self) -> Result<Tensor> {
        let (_, index) = self.pending[0];
        let outcome = self.call.tensor(index).apply_op1_no_bwd(&self);
        self.made.take().map_or(outcome, Ok)
    }

    /// Runs while candle holds the lock of `storage`. It nests the op for the next input, or runs
    /// the kernel if this input was the last.
    fn forward<S: Storage>(&self, storage: &S) -> Result<(S, Shape)> {
        storage.read(|memory| {
            let (_, index) = self.pending[0];
            self.call.note(index, memory)?;
            if let pending @ [_, ..] = &self.pending[1..] {
                self.made.set(Some(Self { pending, made: Cell::new(None), ..*self }.make()?));
                return no_tensor();
            }
            let kernels = self.call.kernels;
            let inputs = self.call.operands.borrow();
            let (shape, dtype) = (self.result)();
            check_size(kernels.name(), &shape, dtype)?;
            // SAFETY: each input's memory was lent to a `forward` that is still on the stack,
            // inside the op that locks its storage. The result's size was just checked, and the
            // caller of `allocate` vouches for the kernels, and for the inputs' device, shapes and
            // dtypes.
            let storage = unsafe { storage.allocate(kernels, (&shape, dtype), &inputs) }?;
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

impl CustomOp1 for NewTensor<'_, '_, '_> {
    fn name(&self) -> &'static str {
        self.call.kernels.name()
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

/// Locks the storages of all operands, and runs `kernels` on them.
///
/// candle's in-place traits give one mutable tensor, and refuse most operands that share storage.
/// So each distinct storage is locked by a custom op of its own. The ops nest in candle's lock
/// order, and the innermost runs the kernel.
///
/// # Safety
/// The tensors meet the conditions of [`super::write()`]. The output at the index `new_output` was
/// allocated for this call.
pub(super) unsafe fn write(
    kernels: &dyn Kernels,
    outputs: &[&Tensor],
    new_output: Option<usize>,
    inputs: &[&Tensor],
) -> Result<()> {
    Locking::begin(kernels, outputs, inputs, |call, pending| {
        Lock { call, new_output, has_run: &Cell::new(false), pending }.take()
    })
}

/// One of the nested ops of [`write()`]. It locks the storage of the first pending operand.
struct Lock<'op, 'a, 'list> {
    call: &'op Locking<'a, 'list>,
    new_output: Option<usize>,
    /// Whether the kernel has run without an error.
    has_run: &'op Cell<bool>,
    /// The operands that are not locked yet, in order. There is at least one. Among the operands of
    /// one storage the outputs come first, so a storage is locked for writing if any output uses it.
    pending: &'op [LockKey],
}

impl Lock<'_, '_, '_> {
    /// Applies this op to the first pending operand: in place to an output, and otherwise as an op
    /// that only reads.
    fn take(&self) -> Result<()> {
        let (_, index) = self.pending[0];
        let tensor = self.call.tensor(index);
        if index < self.call.outputs.len() {
            return tensor.inplace_op1(self);
        }
        match tensor.apply_op1_no_bwd(self) {
            // Once the kernel has run, the error is only `NoTensor`.
            Err(error) if !self.has_run.get() => Err(error),
            _ => Ok(()),
        }
    }

    /// Runs while candle holds the storage's lock. It notes `memory` for every operand in that
    /// storage, then takes the next lock, or runs the kernel if none is left.
    fn hold<S: Storage>(&self, memory: Memory) -> Result<()> {
        let call = self.call;
        let user_count = self.pending.partition_point(|user| user.0 == self.pending[0].0);
        let (users, pending) = self.pending.split_at(user_count);
        users.iter().try_for_each(|&(_, index)| call.note(index, memory))?;
        if !pending.is_empty() {
            return Self { pending, ..*self }.take();
        }
        let operands = call.operands.borrow();
        let (outputs, inputs) = operands.split_at(call.outputs.len());
        let operands = Locked { outputs, new_output: self.new_output, inputs };
        // SAFETY: each operand's memory was lent to a `hold` that is still on the stack, inside the
        // op that locks its storage, and for writing if an output uses it. The caller of `write`
        // guarantees the devices, shapes, dtypes and absence of overlap.
        unsafe { S::run(call.outputs[0].device(), call.kernels, operands) }?;
        self.has_run.set(true);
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

impl InplaceOp1 for Lock<'_, '_, '_> {
    fn name(&self) -> &'static str {
        self.call.kernels.name()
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

impl CustomOp1 for Lock<'_, '_, '_> {
    fn name(&self) -> &'static str {
        self.call.kernels.name()
    }

    for_each_back_end!(hold_for_reading);
}
