//! candle's custom-op traits, implemented once for every [`Operator`] and back end.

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

/// The only public way to candle's recursive read lock is an op that returns a tensor. An op that has
/// none to return leaves its real outcome in a cell, and gives candle this error, which nobody sees.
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
/// Each input is locked by a custom op of its own, nested in address order, since no other order is safe
/// from deadlock with writers.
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

/// [`allocate`] for an operator that also writes existing tensors, which follow its new output.
///
/// # Safety
/// As [`write()`], and the result is not empty. Only for a GPU: on the CPU, candle aborts when memory is
/// short.
pub(crate) unsafe fn allocate_and_write(
    operator: &impl Allocating,
    outputs: &[&Tensor],
    inputs: &[&Tensor],
) -> Result<Tensor> {
    let (shape, dtype) = operator.result(inputs[0].shape(), inputs[0].dtype());
    check_size(operator, &shape, dtype)?;
    // SAFETY: an `Allocating` operator writes all of it before it is returned.
    let result = unsafe { Tensor::empty(shape, dtype, inputs[0].device()) }?;
    let outputs = [&[&result], outputs].concat();
    // SAFETY: the caller's promise, and the first output is new.
    unsafe { lock_and_run(operator, &outputs, 1, inputs) }?;
    without_gradient(result, inputs, operator.name())
}

/// cudarc multiplies unchecked: it would give a short buffer that claims the whole length.
#[inline]
fn check_size(operator: &impl Allocating, shape: &Shape, dtype: DType) -> Result<()> {
    match shape.elem_count().checked_mul(dtype.size_in_bytes()) {
        Some(_) => Ok(()),
        None => Err(cannot_allocate(operator.name(), shape.dims(), dtype)),
    }
}

/// `result`, whose `backward` fails with the operator's name if any input tracks gradients.
#[inline]
fn without_gradient(result: Tensor, inputs: &[&Tensor], name: &'static str) -> Result<Tensor> {
    match inputs.iter().find(|input| input.track_op()) {
        Some(tracked) => tracked.apply_op2(&result, NoGradient(name)),
        None => Ok(result),
    }
}

struct NewTensor<'a, O, const N: usize> {
    operator: &'a O,
    inputs: [&'a Tensor; N],
    /// Of each input, once its lock is taken.
    memory: &'a [Cell<Memory>; N],
    /// Storage address and input index, sorted. There is at least one.
    pending: &'a [(usize, usize)],
    /// The result, if a nested op has already made it.
    made: Cell<Option<Tensor>>,
}

impl<O: Allocating, const N: usize> NewTensor<'_, O, N> {
    fn make(self) -> Result<Tensor> {
        let outcome = self.inputs[self.pending[0].1].apply_op1_no_bwd(&self);
        self.made.take().map_or(outcome, Ok)
    }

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
            // SAFETY: each memory was lent to a `forward` that is still on the stack, inside the op
            // that locks its storage. `allocate`'s caller promised the rest.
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

/// Its second input, tied to its first so that `backward` meets this op and fails with its name.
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
    // SAFETY: the caller's promise.
    unsafe { lock_and_run(operator, outputs, 0, inputs) }
}

/// candle's in-place traits give one mutable tensor and refuse most sharing. So each distinct
/// storage is locked by a custom op of its own, nested in candle's lock order, and the innermost
/// runs the kernel.
///
/// # Safety
/// As [`write()`], and the first `new_outputs` are new.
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

struct Call<'a> {
    operator: &'a dyn Operator,
    outputs: &'a [&'a Tensor],
    new_outputs: usize,
    inputs: &'a [&'a Tensor],
    /// The memory of the outputs and then the inputs, as their locks are taken.
    memory: RefCell<Vec<Option<Memory>>>,
    /// Whether the kernel has run without an error.
    has_run: Cell<bool>,
}

struct Lock<'a> {
    call: &'a Call<'a>,
    /// Storage address and operand index, sorted: among the users of a storage, outputs come first.
    /// There is at least one.
    pending: &'a [(usize, usize)],
}

impl Lock<'_> {
    fn take(&self) -> Result<()> {
        let (Call { outputs, inputs, .. }, (_, index)) = (self.call, self.pending[0]);
        match index.checked_sub(outputs.len()) {
            None => outputs[index].inplace_op1(self),
            Some(input) => match inputs[input].apply_op1_no_bwd(self) {
                Err(error) if !self.call.has_run.get() => Err(error),
                _ => Ok(()),
            },
        }
    }

    fn hold<S: Storage>(&self, memory: Memory) -> Result<()> {
        let call = self.call;
        let users = self.pending.partition_point(|user| user.0 == self.pending[0].0);
        let (users, pending) = self.pending.split_at(users);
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
        // SAFETY: each memory was lent to a `hold` that is still on the stack, inside the op that
        // locks its storage, and for writing if an output uses it. `write`'s caller checked the rest.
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
