//! candle's custom-op traits, implemented once for every [`Operator`] and back end.

use std::cell::RefCell;

use candle_core::{CustomOp1, CustomOp2, Error, InplaceOp1, Layout, Result, Shape, Tensor};

use super::sharing::storage_address;
use super::storage::{Memory, Storage};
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

/// Runs `operator` into a new tensor, from one input or two. Asking for its gradient is an error.
pub(crate) fn allocate(
    operator: impl Allocating,
    first: &Tensor,
    second: Option<&Tensor>,
) -> Result<Tensor> {
    // Recording the op for `backward` costs allocations, which a small call would notice.
    let tracked = first.track_op() || second.is_some_and(Tensor::track_op);
    // candle locks inputs in the order given. Only address order cannot deadlock with writers.
    let swapped = second.is_some_and(|second| storage_address(second) < storage_address(first));
    let op = NewTensor { operator, swapped };
    match (second.map(|second| op.in_order(first, second)), tracked) {
        (None, false) => first.apply_op1_no_bwd(&op),
        (None, true) => first.apply_op1(op),
        (Some([a, b]), false) => a.apply_op2_no_bwd(b, &op),
        (Some([a, b]), true) => a.apply_op2(b, op),
    }
}

struct NewTensor<O> {
    operator: O,
    /// candle has the two inputs in reverse.
    swapped: bool,
}

impl<O: Allocating> NewTensor<O> {
    fn in_order<T>(&self, a: T, b: T) -> [T; 2] {
        if self.swapped { [b, a] } else { [a, b] }
    }

    fn forward<S: Storage>(
        &self,
        first: (&S, &Layout),
        second: Option<(&S, &Layout)>,
    ) -> Result<(S, Shape)> {
        first.0.read(|memory| {
            let (shape, dtype) = self.operator.result(first.1.shape(), memory.dtype);
            // SAFETY: this is called only below, while the inputs are on loan. candle has checked
            // that they share a device.
            let run =
                |inputs: &[_]| unsafe { first.0.allocate(&self.operator, (&shape, dtype), inputs) };
            let storage = match second {
                None => run(&[(memory, first.1)]),
                Some((storage, layout)) => {
                    storage.read(|other| run(&[(memory, first.1), (other, layout)]))
                }
            };
            Ok((storage?, shape))
        })
    }
}

macro_rules! from_one_input {
    ($name:ident, $storage:ty) => {
        fn $name(&self, storage: &$storage, layout: &Layout) -> Result<($storage, Shape)> {
            self.forward((storage, layout), None)
        }
    };
}

impl<O: Allocating> CustomOp1 for NewTensor<O> {
    fn name(&self) -> &'static str {
        self.operator.name()
    }

    for_each_back_end!(from_one_input);
}

macro_rules! from_two_inputs {
    ($name:ident, $storage:ty) => {
        fn $name(
            &self,
            s1: &$storage,
            l1: &Layout,
            s2: &$storage,
            l2: &Layout,
        ) -> Result<($storage, Shape)> {
            let [first, second] = self.in_order((s1, l1), (s2, l2));
            self.forward(first, Some(second))
        }
    };
}

impl<O: Allocating> CustomOp2 for NewTensor<O> {
    fn name(&self) -> &'static str {
        self.operator.name()
    }

    for_each_back_end!(from_two_inputs);
}

/// Runs `operator` into existing tensors, any of which may share storage.
///
/// The caller has checked that all tensors are on one device and not empty, and that they are apart
/// as [`Operator::cpu`] says.
///
/// candle's in-place traits give one mutable tensor and refuse most sharing. So each distinct
/// storage is locked by a custom op of its own, nested in candle's lock order, and the innermost
/// runs the kernel.
pub(crate) fn write(
    operator: &dyn Operator,
    outputs: &[&Tensor],
    inputs: &[&Tensor],
) -> Result<()> {
    let tensors = outputs.iter().chain(inputs).enumerate();
    let mut order: Vec<_> = tensors.map(|(index, t)| (storage_address(t), index)).collect();
    order.sort_unstable();
    let memory = RefCell::new(vec![None; order.len()]);
    Lock { call: &Call { operator, outputs, inputs, memory }, pending: &order }.take()
}

struct Call<'a> {
    operator: &'a dyn Operator,
    outputs: &'a [&'a Tensor],
    inputs: &'a [&'a Tensor],
    /// Of the outputs and then the inputs, as their locks are taken.
    memory: RefCell<Vec<Option<Memory>>>,
}

struct Lock<'a> {
    call: &'a Call<'a>,
    /// Storage address and operand index, sorted: among the users of a storage, outputs come first.
    /// There is at least one.
    pending: &'a [(usize, usize)],
}

/// The only public way to candle's recursive read lock is an op that returns a tensor. An op that has
/// none to return reports success as this error, which no kernel gives.
const FINISHED: Error = Error::UnwrapNone;

impl Lock<'_> {
    fn take(&self) -> Result<()> {
        let (Call { outputs, inputs, .. }, (_, index)) = (self.call, self.pending[0]);
        match index.checked_sub(outputs.len()) {
            None => outputs[index].inplace_op1(self),
            Some(input) => match inputs[input].apply_op1_no_bwd(self) {
                Ok(_) | Err(Error::UnwrapNone) => Ok(()),
                Err(error) => Err(error),
            },
        }
    }

    fn hold<S: Storage>(&self, memory: Memory) -> Result<()> {
        let call = self.call;
        let users = self.pending.partition_point(|user| user.0 == self.pending[0].0);
        let (users, pending) = self.pending.split_at(users);
        users.iter().for_each(|&(_, index)| call.memory.borrow_mut()[index] = Some(memory));
        if !pending.is_empty() {
            return Lock { call, pending }.take();
        }
        let layouts = call.outputs.iter().chain(call.inputs).map(|tensor| tensor.layout());
        let operands: Vec<_> = call.memory.take().into_iter().flatten().zip(layouts).collect();
        let (outputs, inputs) = operands.split_at(call.outputs.len());
        // SAFETY: each memory was lent to a `hold` that is still on the stack, inside the op that
        // locks its storage, and for writing if an output uses it. `write`'s caller checked the rest.
        unsafe { S::run(call.outputs[0].device(), call.operator, outputs, inputs) }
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
            storage.read(|memory| self.hold::<$storage>(memory)).and(Err(FINISHED))
        }
    };
}

impl CustomOp1 for Lock<'_> {
    fn name(&self) -> &'static str {
        self.call.operator.name()
    }

    for_each_back_end!(hold_for_reading);
}
