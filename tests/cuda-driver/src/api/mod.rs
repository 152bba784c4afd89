//! The C interface. Outside a capture, everything happens before the call returns.
//!
//! # Safety
//! Each function has the contract of NVIDIA's function of the same name.
#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

mod blas;
mod device;
mod failures;
mod graphs;
mod kernels;
mod transfers;

pub use {blas::*, device::*, failures::*, graphs::*, kernels::*, transfers::*};

use crate::{Fault, Kind};
use std::cell::{Cell, RefCell};
use std::ffi::c_void;

pub type Status = u32;
pub type Handle = *mut c_void;

pub const SUCCESS: Status = 0;
pub const INVALID_VALUE: Status = 1;
pub const OUT_OF_MEMORY: Status = 2;
const INVALID_DEVICE: Status = 101;
const INVALID_PTX: Status = 218;
const INVALID_HANDLE: Status = 400;
const NOT_FOUND: Status = 500;
const ILLEGAL_ADDRESS: Status = 700;
const MISALIGNED_ADDRESS: Status = 716;
const LAUNCH_FAILED: Status = 719;
const NOT_SUPPORTED: Status = 801;

/// For objects that have no state.
const HANDLE: Handle = std::ptr::dangling_mut();

/// In the order that `stand_in_counts` and then `stand_in_graph_counts` give them.
enum Counter {
    Launches,
    Uploads,
    Downloads,
    DownloadedBytes,
    DeviceCopies,
    Synchronisations,
    LoadedBytes,
    ModuleLoads,
    GraphLaunches,
    Allocations,
    Gemms,
    EventWaits,
}

thread_local! {
    static COUNTS: [Cell<u64>; 12] = const { [const { Cell::new(0) }; 12] };
    static LAST_FAULT: RefCell<Option<Fault>> = const { RefCell::new(None) };
}

fn count(counter: Counter, amount: u64) {
    COUNTS.with(|counts| counts[counter as usize].update(|count| count + amount));
}

/// The calling thread's launches, host-to-device copies, device-to-host copies, device-to-host
/// bytes, device-to-device copies, synchronisations, bytes that kernels loaded from global memory,
/// and module loads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_counts(out: *mut [u64; 8]) {
    // SAFETY: the caller gives room for the result.
    unsafe { out.write(counts_from(Counter::Launches)) }
}

/// The calling thread's launches of graphs, and more that a graph saves: allocations, gemms and
/// waits for events.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_graph_counts(out: *mut [u64; 4]) {
    // SAFETY: the caller gives room for the result.
    unsafe { out.write(counts_from(Counter::GraphLaunches)) }
}

fn counts_from<const N: usize>(first: Counter) -> [u64; N] {
    let first = first as usize;
    COUNTS.with(|counts| std::array::from_fn(|index| counts[first + index].get()))
}

/// The calling thread's latest fault, once.
pub fn take_fault() -> Option<Fault> {
    LAST_FAULT.take()
}

fn report(result: Result<(), Fault>) -> Status {
    let Err(fault) = result else { return SUCCESS };
    eprintln!("CUDA stand-in: {fault}");
    let status = match fault.kind {
        Kind::OutOfBounds | Kind::UseAfterFree => ILLEGAL_ADDRESS,
        Kind::Misaligned => MISALIGNED_ADDRESS,
        Kind::LaunchLimit => INVALID_VALUE,
        Kind::UnknownInstruction => INVALID_PTX,
        _ => LAUNCH_FAILED,
    };
    LAST_FAULT.set(Some(fault));
    status
}

/// Defines functions that ignore their arguments, which the C calling convention lets them omit.
macro_rules! returning {
    ($status:expr => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> Status {
            $status
        }
    )*};
}
use returning;

/// Defines functions that hand back a value through their first argument.
macro_rules! giving {
    ($ty:ty = $value:expr => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(out: *mut $ty) -> Status {
            // SAFETY: the caller gives room for the result.
            unsafe { out.write($value) };
            SUCCESS
        }
    )*};
}
use giving;
