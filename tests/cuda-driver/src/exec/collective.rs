//! Instructions that exchange values among the lanes of a warp.

use super::access::Memory;
use super::warp::Warp;
use crate::fault::Result;
use crate::lanes_of;
use crate::ptx::{Collective, Exchange, Instruction, Shuffle};

/// What a shuffle reads from a lane outside its mask. That is undefined, but harmless if unused,
/// so it is a NaN and a wild index rather than a fault.
const UNDEFINED: u64 = 0x7fed_7fed;

/// The lane to read, unless it falls outside this lane's segment.
fn source(mode: Shuffle, lane: usize, operand: u64, control: u64) -> Option<usize> {
    let (operand, segment) = (operand as usize & 31, (control as usize >> 8) & 31);
    let bound = (lane & segment) | (control as usize & 31 & !segment);
    let source = match mode {
        Shuffle::Up => return lane.checked_sub(operand).filter(|&source| source >= bound),
        Shuffle::Down => lane + operand,
        Shuffle::Butterfly => lane ^ operand,
        Shuffle::Index => (lane & segment) | (operand & !segment),
    };
    (source <= bound).then_some(source)
}

impl Warp {
    /// Every lane that a mask names is in `on`.
    pub fn collective(
        &mut self,
        collective: &Collective,
        instruction: &Instruction,
        on: u32,
        memory: &mut Memory,
    ) -> Result<()> {
        match *collective {
            Collective::MultiplyMatrices(ty) => self.multiply_matrices(instruction, ty),
            Collective::LoadMatrices { offset, count, transposed } => {
                memory.load_matrices(self, instruction, offset, count, transposed)?;
            }
            Collective::Exchange(ref exchange) => self.exchange(exchange, instruction, on, memory),
        }
        Ok(())
    }

    fn exchange(
        &mut self,
        exchange: &Exchange,
        instruction: &Instruction,
        on: u32,
        memory: &mut Memory,
    ) {
        let Instruction { inputs, outputs, .. } = instruction;
        let (masks, values) = (self.file[inputs[0]], self.file[inputs[1]]);
        let votes = self.predicate(inputs[1]);
        for lane in lanes_of(on) {
            let mask = masks[lane] as u32;
            self.file[outputs[0]][lane] = match exchange {
                Exchange::Sync => {
                    if lane == mask.trailing_zeros() as usize {
                        memory.shared.warp_barrier(self.index, mask);
                    }
                    continue;
                }
                Exchange::Shuffle(mode) => {
                    let source =
                        source(*mode, lane, self.file[inputs[2]][lane], self.file[inputs[3]][lane]);
                    self.file[outputs[1]][lane] = source.is_some().into();
                    let source = source.unwrap_or(lane);
                    if mask & (1 << source) == 0 { UNDEFINED } else { values[source] }
                }
                Exchange::Vote(result) => result(votes & mask, mask).into(),
                Exchange::MatchAny(ty) => {
                    let int = ty.extender();
                    let same =
                        lanes_of(mask).filter(|&other| int(values[other]) == int(values[lane]));
                    same.map(|other| 1 << other).sum()
                }
                Exchange::Reduce(update) => {
                    let members = lanes_of(mask).map(|other| values[other]);
                    members.reduce(|a, b| update(a, b, 0)).unwrap_or_default()
                }
            };
        }
    }
}
