//! `mma` and `ldmatrix`, which spread a matrix over the registers of a whole warp.
//!
//! Both divide a matrix into blocks of 8 × 8. Lane `l` holds two adjacent elements of each block:
//! those in row `l / 4`, from column `2 (l % 4)` on.

use super::access::{Memory, Mode};
use super::shared::Threads;
use super::warp::Warp;
use crate::alu::round::{f32_bits, from_bf16, from_f16};
use crate::fault::{Result, fail};
use crate::ptx::{Instruction, Type};

/// The row and the first column of a lane's two elements in a block.
fn place_of(lane: usize) -> (usize, usize) {
    (lane / 4, lane % 4 * 2)
}

impl Warp {
    /// `D = A B + C` for `m16n8k16`. The inputs are the mask, then the registers of A, B and C.
    pub fn multiply_matrices(&mut self, instruction: &Instruction, ty: Type) {
        match ty {
            Type::F16 => self.multiply_as(instruction, from_f16),
            Type::Bf16 => self.multiply_as(instruction, from_bf16),
            _ => unreachable!("decoding allows no other type"),
        }
    }

    #[inline(always)]
    fn multiply_as(&mut self, instruction: &Instruction, widen: impl Fn(u64) -> f32) {
        let Instruction { inputs, outputs, .. } = instruction;
        let (mut a, mut b, mut sums) = ([[0.0; 16]; 16], [[0.0; 8]; 16], [[0.0; 8]; 16]);
        for lane in 0..32 {
            let (row, column) = place_of(lane);
            for half in 0..2 {
                let element = |input: usize| widen(self.file[inputs[input]][lane] >> (16 * half));
                // The blocks of A go down, and then across.
                for block in 0..4 {
                    a[row + block % 2 * 8][column + half + block / 2 * 8] = element(1 + block);
                }
                for block in 0..2 {
                    // B is stored by columns.
                    b[column + half + block * 8][row] = element(5 + block);
                    let bits = self.file[inputs[7 + 2 * block + half]][lane];
                    sums[row + block * 8][column + half] = f32::from_bits(bits as u32);
                }
            }
        }
        // The manual leaves the order and rounding of these sums open.
        for (sums, a) in sums.iter_mut().zip(a) {
            for (a, b) in a.into_iter().zip(b) {
                sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
            }
        }
        for (index, &output) in outputs.iter().enumerate() {
            self.file[output] = std::array::from_fn(|lane| {
                let (row, column) = place_of(lane);
                f32_bits(sums[row + index / 2 * 8][column + index % 2])
            });
        }
    }
}

impl Memory {
    /// `ldmatrix` of `count` blocks. Lane `8 i + r` gives the address of row `r` of block `i`.
    pub fn load_matrices(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        offset: u64,
        count: usize,
        transposed: bool,
    ) -> Result<()> {
        let addresses = warp.file[instruction.inputs[1]];
        // A row reaches other lanes than the one that names it, so the whole warp counts as its reader.
        let readers = Threads { warp: warp.index, lanes: u32::MAX };
        for (block, &output) in instruction.outputs[..count].iter().enumerate() {
            let mut rows = [[0u16; 8]; 8];
            for (lane, row) in (8 * block..).zip(&mut rows) {
                warp.position.1 = lane;
                let address = addresses[lane].wrapping_add(offset) as u32;
                if !address.is_multiple_of(16) {
                    fail!(Misaligned, "a matrix row at {address:#x} in shared memory");
                }
                let bytes = self.shared.locate(address, 16, readers, Mode::Read)?;
                // SAFETY: `locate` has checked these 16 bytes.
                *row = unsafe { bytes.cast::<[u16; 8]>().read_unaligned() };
            }
            warp.file[output] = std::array::from_fn(|lane| {
                let (row, column) = place_of(lane);
                let element = |at: usize| if transposed { rows[at][row] } else { rows[row][at] };
                u64::from(element(column)) | u64::from(element(column + 1)) << 16
            });
        }
        Ok(())
    }
}
