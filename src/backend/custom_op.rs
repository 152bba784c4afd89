//! candle's custom-op traits, implemented once for every [`Operator`].

use std::cell::RefCell;

use candle_core::{
    CpuStorage, CustomOp1, CustomOp2, Error, InplaceOp1, Layout, Result, Shape, Tensor,
};

use super::sharing::storage_address;
use super::{Allocating, Operator, cpu};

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

impl<O> NewTensor<O> {
    fn in_order<T>(&self, a: T, b: T) -> [T; 2] {
        if self.swapped { [b, a] } else { [a, b] }
    }
}

impl<O: Allocating> CustomOp1 for NewTensor<O> {
    fn name(&self) -> &'static str {
        self.operator.name()
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        cpu::run_allocating(&self.operator, &[cpu::Input::new(storage, layout)?])
    }
}

impl<O: Allocating> CustomOp2 for NewTensor<O> {
    fn name(&self) -> &'static str {
        self.operator.name()
    }

    fn cpu_fwd(
        &self,
        s1: &CpuStorage,
        l1: &Layout,
        s2: &CpuStorage,
        l2: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        cpu::run_allocating(
            &self.operator,
            &self.in_order(cpu::Input::new(s1, l1)?, cpu::Input::new(s2, l2)?),
        )
    }
}

/// Runs `operator` into existing tensors, any of which may share storage.
///
/// The caller has checked that all tensors are on one device and not empty, and that they are apart
/// as [`Operator::cpu`] says.
///
/// candle's in-place traits give one mutable tensor and refuse most sharing. So each distinct
/// storage is locked by a custom op of its own, nested in candle's lock order, and the innermost
/// runs the kernel. candle's own operators read two tensors in any order, which can deadlock with a
/// call that writes both, so CPU operators write one storage at a time.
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
    memory: RefCell<Vec<Option<cpu::Memory>>>,
}

impl Call<'_> {
    /// # Safety
    /// The lock of every storage in `memory` is still held, for writing if it is an output's.
    unsafe fn run(&self) -> Result<()> {
        let memory = self.memory.borrow();
        let mut memory = memory.iter().flatten();
        let outputs = self.outputs.iter().zip(&mut memory);
        // SAFETY: the storage is locked for writing, and `write`'s caller keeps the views apart.
        let outputs =
            outputs.map(|(t, &memory)| unsafe { cpu::Output::from_raw(memory, t.layout()) });
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let inputs = self.inputs.iter().zip(memory);
        // SAFETY: the storage is locked, so only this call can write it.
        let inputs = inputs.map(|(t, &memory)| unsafe { cpu::Input::from_raw(memory, t.layout()) });
        self.operator.cpu(&outputs, &inputs.collect::<Result<Vec<_>>>()?)
    }
}

struct Lock<'a> {
    call: &'a Call<'a>,
    /// Storage address and operand index, sorted: among the users of a storage, outputs come first.
    pending: &'a [(usize, usize)],
}

/// The only public way to candle's recursive read lock is an op that returns a tensor. An op
/// that has none to return reports success as this error, which no kernel gives.
const FINISHED: Error = Error::UnwrapNone;

impl Lock<'_> {
    fn take(&self) -> Result<()> {
        let Call { outputs, inputs, .. } = self.call;
        match self.pending.first() {
            // SAFETY: each storage was recorded by a `hold` that is still on the stack, inside the
            // op that locks it. One with an output was locked through that output, for writing.
            None => unsafe { self.call.run() },
            Some(&(_, index)) if index < outputs.len() => outputs[index].inplace_op1(self),
            Some(&(_, index)) => match inputs[index - outputs.len()].apply_op1_no_bwd(self) {
                Ok(_) | Err(Error::UnwrapNone) => Ok(()),
                Err(error) => Err(error),
            },
        }
    }

    fn hold(&self, memory: cpu::Memory) -> Result<()> {
        let users = self.pending.partition_point(|user| user.0 == self.pending[0].0);
        let (users, pending) = self.pending.split_at(users);
        for &(_, index) in users {
            self.call.memory.borrow_mut()[index] = Some(memory);
        }
        Lock { call: self.call, pending }.take()
    }
}

impl InplaceOp1 for Lock<'_> {
    fn name(&self) -> &'static str {
        self.call.operator.name()
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.hold(cpu::Memory::writable(storage))
    }
}

impl CustomOp1 for Lock<'_> {
    fn name(&self) -> &'static str {
        self.call.operator.name()
    }

    fn cpu_fwd(&self, storage: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.hold(cpu::Memory::readable(storage)).and(Err(FINISHED))
    }
}
