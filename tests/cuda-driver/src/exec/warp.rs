//! Runs a warp, one instruction for all its active lanes at a time.

use super::access::Memory;
use super::copies::Copies;
use crate::fault::{Result, fail};
use crate::ptx::{Instruction, Op, Reg};
use crate::{Lanes, lanes_of};

/// Sets of lanes by the instruction that they are at, the lowest last.
#[derive(Default)]
struct Groups(Vec<(usize, u32)>);

impl Groups {
    fn add(&mut self, pc: usize, lanes: u32) {
        if lanes != 0 {
            let at = self.0.partition_point(|group| group.0 > pc);
            match self.0.get_mut(at) {
                Some(group) if group.0 == pc => group.1 |= lanes,
                _ => self.0.insert(at, (pc, lanes)),
            }
        }
    }

    fn take(&mut self, pc: usize) -> u32 {
        self.0.iter().position(|group| group.0 == pc).map_or(0, |at| self.0.remove(at).1)
    }
}

pub struct Warp {
    pub index: usize,
    /// The lanes that have a thread.
    pub present: u32,
    pub file: Vec<Lanes>,
    /// The instruction and lane to blame for a fault.
    pub position: (usize, usize),
    /// Of each lane.
    pub copies: [Copies; 32],
    ready: Groups,
    at_collective: Groups,
    at_barrier: Groups,
}

impl Warp {
    pub fn new(index: usize, present: u32, registers: usize) -> Self {
        let (copies, ready, at_collective, at_barrier) = Default::default();
        let file = vec![[0; 32]; registers];
        Self { index, present, file, position: (0, 0), copies, ready, at_collective, at_barrier }
    }

    /// The lanes in which a predicate is true.
    pub fn predicate(&self, register: Reg) -> u32 {
        let bits = self.file[register].iter().enumerate();
        bits.fold(0, |mask, (lane, &value)| mask | ((value as u32 & 1) << lane))
    }

    /// Runs all lanes from `start` until each has exited or waits at a block barrier. The lanes
    /// furthest behind go first, which brings divergent ones back together.
    pub fn run(&mut self, code: &[Instruction], start: usize, memory: &mut Memory) -> Result<()> {
        self.at_barrier.0.clear();
        self.ready.add(start, self.present);
        while let Some((pc, lanes)) = self.ready.0.pop() {
            self.run_group(code, pc, lanes, memory)?;
        }
        if let Some(&(pc, lanes)) = self.at_collective.0.first() {
            self.position = (pc, lanes.trailing_zeros() as usize);
            fail!(InactiveLane, "only lanes {lanes:#010x} arrive, but the mask names more");
        }
        Ok(())
    }

    /// Runs until the lanes part, wait or catch up with others.
    fn run_group(
        &mut self,
        code: &[Instruction],
        mut pc: usize,
        lanes: u32,
        memory: &mut Memory,
    ) -> Result<()> {
        let others = self.ready.0.last().map_or(usize::MAX, |group| group.0);
        while pc < others {
            let instruction = &code[pc];
            let Instruction { op, guard, outputs, inputs, .. } = instruction;
            let on = match *guard {
                None => lanes,
                Some((predicate, true)) => lanes & self.predicate(predicate),
                Some((predicate, false)) => lanes & !self.predicate(predicate),
            };
            self.position.0 = pc;
            pc += 1;
            match op {
                _ if on == 0 => {}
                Op::Alu(alu) => alu(&mut self.file, outputs[0], inputs, on),
                Op::Load(access) => memory.load(self, instruction, access, on)?,
                Op::Store(access) => memory.store(self, instruction, access, on)?,
                Op::Atomic(access, update) => {
                    memory.atomic(self, instruction, access, update, on)?
                }
                Op::StartCopy(copy) => memory.start_copies(self, instruction, copy, on)?,
                Op::CommitCopies => self.commit_copies(on),
                Op::WaitForCopies(pending) => memory.wait_for_copies(self, *pending, on)?,
                Op::ActiveMask => {
                    lanes_of(on).for_each(|lane| self.file[outputs[0]][lane] = on.into())
                }
                Op::Branch(target) if on == lanes => pc = *target,
                Op::Trap => {
                    self.position.1 = on.trailing_zeros() as usize;
                    fail!(Trap, "the kernel gave up");
                }
                Op::Branch(_) | Op::Exit | Op::Barrier(_) | Op::Collective(_) => {
                    self.ready.add(pc, lanes & !on);
                    match op {
                        Op::Branch(target) => self.ready.add(*target, on),
                        Op::Barrier(_) => self.at_barrier.add(pc - 1, on),
                        Op::Collective(collective) => {
                            let on = on | self.at_collective.take(pc - 1);
                            if self.members(inputs[0], on)? == on {
                                self.collective(collective, instruction, on, memory)?;
                                self.ready.add(pc, on);
                            } else {
                                self.at_collective.add(pc - 1, on);
                            }
                        }
                        _ => {}
                    }
                    return Ok(());
                }
            }
        }
        self.ready.add(pc, lanes);
        Ok(())
    }

    /// All the lanes that the active ones name in their member masks.
    fn members(&mut self, masks: Reg, on: u32) -> Result<u32> {
        let mut all = 0;
        for lane in lanes_of(on) {
            let mask = self.file[masks][lane] as u32;
            if mask & (1 << lane) == 0 {
                self.position.1 = lane;
                fail!(InactiveLane, "the mask {mask:#010x} leaves this lane out");
            }
            all |= mask;
        }
        Ok(all)
    }

    pub fn first_barrier(&self) -> Option<usize> {
        self.at_barrier.0.first().map(|group| group.0)
    }

    pub fn check_arrival(&mut self, barrier: usize) -> Result<()> {
        let missing = self.present & !self.at_barrier.take(barrier);
        let Some(lane) = lanes_of(missing).next() else { return Ok(()) };
        self.position = (barrier, lane);
        if self.at_barrier.0.iter().any(|group| group.1 & (1 << lane) != 0) {
            fail!(DivergentBarrier, "others wait here, but this thread waits at another barrier");
        }
        fail!(DivergentBarrier, "others wait here, but this thread has exited")
    }
}
