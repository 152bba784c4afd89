//! `cp.async`: copies from global to shared memory, which finish when their thread waits for them.
//!
//! A copy counts as a write of its thread twice: when it starts, and when the thread has waited for
//! its group. In between, its bytes in shared memory can be neither read nor written.

use std::collections::VecDeque;

use super::access::{Memory, Mode};
use super::shared::Threads;
use super::warp::Warp;
use crate::fault::{Result, fail};
use crate::lanes_of;
use crate::ptx::{AsyncCopy, Instruction};

struct Unfinished {
    /// How many groups its thread had committed when it started.
    group: u32,
    address: u32,
    len: usize,
}

/// One thread's copies.
#[derive(Default)]
pub struct Copies {
    committed_groups: u32,
    unfinished: VecDeque<Unfinished>,
}

impl Memory {
    /// The inputs are the two addresses, and a predicate that makes the copy write zeros.
    pub fn start_copies(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        copy: &AsyncCopy,
        on: u32,
    ) -> Result<()> {
        let &AsyncCopy { to_offset, from_offset, len } = copy;
        let inputs = &instruction.inputs;
        let zero_filled = warp.predicate(inputs[2]);
        for lane in lanes_of(on) {
            warp.position.1 = lane;
            let to = warp.file[inputs[0]][lane].wrapping_add(to_offset) as u32;
            let from = warp.file[inputs[1]][lane].wrapping_add(from_offset);
            if !(u64::from(to) | from).is_multiple_of(len as u64) {
                fail!(Misaligned, "a copy of {len} bytes from {from:#x} to {to:#x}");
            }
            let zeros = [0; 16];
            let source = match zero_filled & (1 << lane) {
                0 => self.locate_global(from, len, Mode::Read)?.cast_const(),
                _ => zeros.as_ptr(),
            };
            let target = self.shared.start_copy(to, len, Threads::one(warp.index, lane))?;
            // SAFETY: both ranges have been checked, and they lie in different spaces.
            unsafe { target.copy_from_nonoverlapping(source, len) };
            let copies = &mut warp.copies[lane];
            copies.unfinished.push_back(Unfinished {
                group: copies.committed_groups,
                address: to,
                len,
            });
        }
        Ok(())
    }

    /// Finishes the copies of all committed groups but the latest `pending`.
    pub fn wait_for_copies(&mut self, warp: &mut Warp, pending: u32, on: u32) -> Result<()> {
        for lane in lanes_of(on) {
            let Copies { committed_groups, unfinished } = &mut warp.copies[lane];
            let is_due = |copy: &mut Unfinished| copy.group + pending < *committed_groups;
            while let Some(Unfinished { address, len, .. }) = unfinished.pop_front_if(is_due) {
                self.shared.finish_copy(address, len, Threads::one(warp.index, lane))?;
            }
        }
        Ok(())
    }
}

impl Warp {
    pub fn commit_copies(&mut self, on: u32) {
        lanes_of(on).for_each(|lane| self.copies[lane].committed_groups += 1);
    }

    /// A copy that outlives its block could land in the shared memory of the next one.
    pub fn check_copies_finished(&mut self) -> Result<()> {
        let Some(lane) = self.copies.iter().position(|copies| !copies.unfinished.is_empty()) else {
            return Ok(());
        };
        self.position.1 = lane;
        fail!(UnfinishedCopy, "the thread exits without having waited for a copy")
    }
}
