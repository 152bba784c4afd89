//! A launch: its limits, and the scheduling of blocks and of their warps.

mod access;
mod collective;
mod copies;
mod matrix;
mod shared;
mod warp;

use crate::card::{Card, DEFAULT_SHARED_BYTES};
use crate::fault::{Result, fail};
use crate::lanes_of;
use crate::ptx::{Kernel, Op, Special};
use access::Memory;
use warp::Warp;

/// The limits that all cards share.
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_THREADS: u64 = 1024;
const MAX_PARAMETER_BYTES: usize = 32_764;

pub struct Launch<'a> {
    pub card: &'a Card,
    pub kernel: &'a Kernel,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    /// The limit on `dynamic_shared`, if the host has set one.
    pub max_dynamic_shared: Option<usize>,
    pub parameters: Vec<u8>,
}

fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).product()
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

impl Launch<'_> {
    /// Returns how many bytes were loaded from global memory.
    pub fn run(&self) -> Result<u64> {
        let name = &self.kernel.name;
        self.check_limits().map_err(|fault| fault.within(format_args!("kernel {name}")))?;
        let threads = volume(self.block) as usize;
        let mut memory = Memory::new(self, threads);
        let mut warps: Vec<_> =
            (0..threads.div_ceil(32)).map(|index| self.warp(index, threads)).collect();

        // Odd blocks and then even ones, both downwards: a kernel that needs an order gets neither.
        let blocks = (0..volume(self.grid)).rev();
        for index in blocks.clone().filter(|i| i % 2 == 1).chain(blocks.filter(|i| i % 2 == 0)) {
            let block = coordinates(index, self.grid);
            self.run_block(block, &mut warps, &mut memory).map_err(|(warp, fault)| {
                let (pc, lane) = warps[warp].position;
                let thread = coordinates((warp * 32 + lane) as u64, self.block);
                let text = &self.kernel.code[pc].text;
                fault.within(format_args!(
                    "kernel {name}, block {block:?}, thread {thread:?}, `{text}`"
                ))
            })?;
        }
        Ok(memory.bytes_loaded)
    }

    fn check_limits(&self) -> Result<()> {
        let Self { kernel, grid, block, dynamic_shared, .. } = self;
        let fits = |size: &[u32; 3], max: [u32; 3]| (0..3).all(|i| (1..=max[i]).contains(&size[i]));
        if !fits(grid, MAX_GRID) {
            fail!(LaunchLimit, "a grid of {grid:?}");
        }
        let max_threads = kernel.max_threads.unwrap_or(MAX_THREADS).min(MAX_THREADS);
        if !fits(block, MAX_BLOCK) || volume(*block) > max_threads {
            fail!(LaunchLimit, "a block of {block:?}, where {max_threads} threads are allowed");
        }
        let fixed: usize = kernel.shared.iter().map(|layout| layout.size).sum();
        let max = self.max_dynamic_shared.map_or(DEFAULT_SHARED_BYTES, |max| fixed + max);
        if fixed > DEFAULT_SHARED_BYTES
            || fixed + dynamic_shared > max.min(self.card.max_shared_bytes)
        {
            fail!(
                LaunchLimit,
                "{fixed} static and {dynamic_shared} dynamic bytes of shared memory"
            );
        }
        if self.parameters.len() > MAX_PARAMETER_BYTES {
            fail!(LaunchLimit, "{} bytes of parameters", self.parameters.len());
        }
        Ok(())
    }

    /// A warp with the registers that are the same in every block.
    fn warp(&self, index: usize, threads: usize) -> Warp {
        let present = u32::MAX >> (32 - (threads - index * 32).min(32));
        let mut warp = Warp::new(index, present, self.kernel.registers);
        for &(register, value) in &self.kernel.constants {
            warp.file[register] = [value; 32];
        }
        for &(register, special) in &self.kernel.specials {
            warp.file[register] = std::array::from_fn(|lane| {
                u64::from(match special {
                    Special::Thread(axis) => {
                        coordinates((index * 32 + lane) as u64, self.block)[axis]
                    }
                    Special::BlockSize(axis) => self.block[axis],
                    Special::GridSize(axis) => self.grid[axis],
                    Special::Lane(value) => value(lane as u32),
                    Special::Block(_) => 0,
                })
            });
        }
        warp
    }

    /// A fault comes with the number of its warp.
    fn run_block(
        &self,
        block: [u32; 3],
        warps: &mut [Warp],
        memory: &mut Memory,
    ) -> std::result::Result<(), (usize, crate::Fault)> {
        let code = &self.kernel.code;
        memory.shared.start_block();
        for warp in warps.iter_mut() {
            for &(register, special) in &self.kernel.specials {
                if let Special::Block(axis) = special {
                    warp.file[register] = [block[axis].into(); 32];
                }
            }
        }
        let mut start = 0;
        loop {
            for warp in warps.iter_mut().rev() {
                warp.run(code, start, memory).map_err(|fault| (warp.index, fault))?;
            }
            let Some(barrier) = warps.iter().find_map(Warp::first_barrier) else {
                return warps.iter_mut().try_for_each(|warp| {
                    warp.check_copies_finished().map_err(|fault| (warp.index, fault))
                });
            };
            for warp in warps.iter_mut() {
                warp.check_arrival(barrier).map_err(|fault| (warp.index, fault))?;
            }
            if let Op::Barrier(Some(reduce)) = code[barrier].op {
                let (input, output) = (code[barrier].inputs[0], code[barrier].outputs[0]);
                let yes =
                    |warp: &Warp| lanes_of(warp.present & warp.predicate(input)).count() as u32;
                let result = reduce(warps.iter().map(yes).sum(), volume(self.block) as u32);
                warps.iter_mut().for_each(|warp| warp.file[output] = [result.into(); 32]);
            }
            memory.shared.block_barrier();
            start = barrier + 1;
        }
    }
}
