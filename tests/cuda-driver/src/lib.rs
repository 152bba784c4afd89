//! A stand-in for the CUDA driver that executes PTX on the CPU, and refuses what a card might let
//! pass by luck.

mod alu;
pub mod api;
mod card;
mod exec;
mod fault;
mod memory;
mod ptx;

pub use fault::{Fault, Kind};
pub use ptx::Module;

/// One register across a warp. Bits above a value's type are unspecified, so readers truncate.
type Lanes = [u64; 32];

/// The lanes that a mask names.
fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % 32);
        mask &= mask.wrapping_sub(1);
        lane
    })
}
