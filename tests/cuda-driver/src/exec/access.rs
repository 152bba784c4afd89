//! Loads, stores and atomics in every space.

use super::Launch;
use super::shared::{Shared, Threads};
use super::warp::Warp;
use crate::alu::Update;
use crate::fault::{Result, fail};
use crate::lanes_of;
use crate::memory::{OFFSET_BITS, OFFSET_MASK, Span};
use crate::ptx::{Access, Instruction, Space};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Read,
    Write,
    Atomic,
}

/// Memory as one launch sees it.
pub struct Memory {
    pub shared: Shared,
    pub bytes_loaded: u64,
    /// The allocations touched so far, by number, the latest first. Holding them spares a lock.
    global: Vec<(u64, Span)>,
    local: Vec<u8>,
    local_bytes: usize,
    parameters: Vec<u8>,
}

/// Calls a method with the element size and count as constants, so that copies compile to moves.
macro_rules! with_shape {
    ($access:expr, $self:ident.$method:ident $arguments:tt) => {
        match ($access.ty.bytes(), $access.count) {
            (1, 1) => $self.$method::<1, 1> $arguments,
            (1, 2) => $self.$method::<1, 2> $arguments,
            (1, 4) => $self.$method::<1, 4> $arguments,
            (2, 1) => $self.$method::<2, 1> $arguments,
            (2, 2) => $self.$method::<2, 2> $arguments,
            (2, 4) => $self.$method::<2, 4> $arguments,
            (4, 1) => $self.$method::<4, 1> $arguments,
            (4, 2) => $self.$method::<4, 2> $arguments,
            (4, 4) => $self.$method::<4, 4> $arguments,
            (8, 1) => $self.$method::<8, 1> $arguments,
            (8, 2) => $self.$method::<8, 2> $arguments,
            _ => unreachable!("decoding allows no other shape"),
        }
    };
}

#[inline(always)]
fn value(bytes: &[u8]) -> u64 {
    let mut wide = [0; 8];
    wide[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(wide)
}

impl Memory {
    pub fn new(launch: &Launch, threads: usize) -> Self {
        let local_bytes = launch.kernel.local_bytes;
        Self {
            shared: Shared::new(&launch.kernel.shared, launch.dynamic_shared),
            bytes_loaded: 0,
            global: Vec::new(),
            // Compilers copy padding through local memory, so unwritten bytes are junk, not faults.
            local: vec![0xed; local_bytes * threads],
            local_bytes,
            parameters: launch.parameters.clone(),
        }
    }

    #[cold]
    fn bring_to_front(&mut self, address: u64) -> Result<()> {
        let number = address >> OFFSET_BITS;
        let at =
            self.global.iter().position(|known| known.0 == number).unwrap_or(self.global.len());
        if at == self.global.len() {
            self.global.push((number, Span::around(address)?));
        }
        self.global.swap(0, at);
        Ok(())
    }

    /// Checks an access of up to 16 bytes, and returns where they are.
    #[inline(always)]
    pub fn locate_global(&mut self, address: u64, len: usize, mode: Mode) -> Result<*mut u8> {
        if self.global.first().is_none_or(|latest| latest.0 != address >> OFFSET_BITS) {
            self.bring_to_front(address)?;
        }
        let (span, offset) = (&self.global[0].1, (address & OFFSET_MASK) as usize);
        self.bytes_loaded += if mode == Mode::Read { len as u64 } else { 0 };
        match mode {
            Mode::Write => span.writable(offset, len),
            Mode::Read | Mode::Atomic => span.readable(offset, len),
        }
    }

    /// Checks one lane's access, and returns its bytes.
    #[inline(always)]
    fn locate(
        &mut self,
        warp: &mut Warp,
        lane: usize,
        instruction: &Instruction,
        access: &Access,
        len: usize,
        mode: Mode,
    ) -> Result<&mut [u8]> {
        warp.position.1 = lane;
        let thread = warp.index * 32 + lane;
        let mut address = warp.file[instruction.inputs[0]][lane].wrapping_add(access.offset);
        let mut space = access.space;
        if space == Space::Generic {
            let contains = |space: &Space| address & !OFFSET_MASK == space.window();
            space = [Space::Shared, Space::Local, Space::Param]
                .into_iter()
                .find(contains)
                .unwrap_or(Space::Global);
            address -= space.window();
        }
        if !address.is_multiple_of(len as u64) {
            fail!(Misaligned, "{} bytes at {:#x} in {:?} memory", { len }, { address }, { space });
        }
        let start = match space {
            Space::Shared => {
                self.shared.locate(address as u32, len, Threads::one(warp.index, lane), mode)?
            }
            Space::Local | Space::Param => {
                let all = match space {
                    Space::Local => {
                        &mut self.local[thread * self.local_bytes..][..self.local_bytes]
                    }
                    _ if mode == Mode::Read => &mut self.parameters[..],
                    _ => fail!(OutOfBounds, "a write to a parameter"),
                };
                let size = all.len();
                match all.get_mut(address as usize..).and_then(|rest| rest.get_mut(..len)) {
                    Some(bytes) => return Ok(bytes),
                    None => {
                        fail!(OutOfBounds, "offset {} of {size} in {:?} memory", address as i64, {
                            space
                        })
                    }
                }
            }
            Space::Global | Space::Generic => self.locate_global(address, len, mode)?,
        };
        // SAFETY: the range has been checked, and lies in memory that `self` keeps alive.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    pub fn load(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        access: &Access,
        on: u32,
    ) -> Result<()> {
        // Every thread starts by loading the same parameters, so one load can do for the warp.
        let addresses = &warp.file[instruction.inputs[0]];
        if access.space == Space::Param && on == u32::MAX && *addresses == [addresses[0]; 32] {
            with_shape!(access, self.load_as(warp, instruction, access, 1))?;
            for &output in &instruction.outputs[..access.count] {
                warp.file[output] = [warp.file[output][0]; 32];
            }
            return Ok(());
        }
        with_shape!(access, self.load_as(warp, instruction, access, on))
    }

    fn load_as<const SIZE: usize, const COUNT: usize>(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        access: &Access,
        on: u32,
    ) -> Result<()> {
        let extend = access.ty.extender();
        for lane in lanes_of(on) {
            let bytes = self.locate(warp, lane, instruction, access, SIZE * COUNT, Mode::Read)?;
            for (element, output) in bytes.chunks_exact(SIZE).zip(instruction.outputs) {
                warp.file[output][lane] = extend(value(element));
            }
        }
        Ok(())
    }

    pub fn store(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        access: &Access,
        on: u32,
    ) -> Result<()> {
        with_shape!(access, self.store_as(warp, instruction, access, on))
    }

    fn store_as<const SIZE: usize, const COUNT: usize>(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        access: &Access,
        on: u32,
    ) -> Result<()> {
        for lane in lanes_of(on) {
            let bytes = self.locate(warp, lane, instruction, access, SIZE * COUNT, Mode::Write)?;
            for (element, &input) in bytes.chunks_exact_mut(SIZE).zip(&instruction.inputs[1..]) {
                element.copy_from_slice(&warp.file[input][lane].to_le_bytes()[..SIZE]);
            }
        }
        Ok(())
    }

    pub fn atomic(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        access: &Access,
        update: &Update,
        on: u32,
    ) -> Result<()> {
        let Instruction { inputs, outputs, .. } = instruction;
        let len = access.ty.bytes();
        for lane in lanes_of(on) {
            let bytes = self.locate(warp, lane, instruction, access, len, Mode::Atomic)?;
            let old = value(bytes);
            let new = update(old, warp.file[inputs[1]][lane], warp.file[inputs[2]][lane]);
            bytes.copy_from_slice(&new.to_le_bytes()[..len]);
            warp.file[outputs[0]][lane] = old;
        }
        Ok(())
    }
}
