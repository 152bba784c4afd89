//! Planted faults are caught, and their corrected twins run.

use super::*;
use cuda_stand_in::Kind::{self, *};
use std::sync::LazyLock;

pub static PTX: LazyLock<CString> = LazyLock::new(|| compile("faults.cu", "compute_75"));
pub const SHAPE: Shape = Shape { grid: [2, 1, 1], block: [64, 1, 1], shared: 256 };

pub fn input() -> Vec<i32> {
    (0..128).collect()
}

fn run(name: &str, shape: Shape, wrong: i32) -> Result<Vec<i32>, Fault> {
    run_in(&PTX, name, shape, wrong)
}

fn run_in(ptx: &CString, name: &str, shape: Shape, wrong: i32) -> Result<Vec<i32>, Fault> {
    let output = allocate(512);
    launch(ptx, name, shape, (upload(&input()), output, wrong))?;
    Ok(download(output, 128))
}

pub fn check_twins(ptx: &CString, name: &str, kind: Kind) {
    assert_eq!(run_in(ptx, name, SHAPE, 1).unwrap_err().kind, kind);
    assert_eq!(run_in(ptx, name, SHAPE, 0).unwrap(), input());
}

macro_rules! twins {
    ($($kind:ident: $($name:ident)*;)*) => {$($(
        #[test]
        fn $name() {
            super::faults::check_twins(&PTX, stringify!($name), $kind);
        }
    )*)*};
}
pub(crate) use twins;

twins! {
    OutOfBounds: read_past_end write_before_start shared_past_end local_past_end parameter_past_end;
    Misaligned: misaligned_global misaligned_shared;
    Uninitialised: uninitialised_global uninitialised_shared;
    Race: read_after_write write_after_read race_in_warp warp_barrier_too_narrow race_on_a_byte
        read_during_atomics;
    DivergentBarrier: exit_before_barrier different_barriers;
    InactiveLane: shuffle_with_absent_lane vote_outside_mask;
    Trap: failed_assertion;
}

#[test]
fn a_fault_says_where_it_is() {
    let message = run("read_past_end", SHAPE, 1).unwrap_err().message;
    let place = "kernel read_past_end, block [1, 0, 0], thread [63, 0, 0], `ld.global";
    assert!(message.starts_with(place), "{message}");
}

#[test]
fn use_after_free() {
    let from = upload(&input());
    outcome(cuMemFreeAsync(from, null_mut())).unwrap();
    let fault = launch(&PTX, "bounded", SHAPE, (from, allocate(512), 0)).unwrap_err();
    assert_eq!(fault.kind, UseAfterFree);
    assert_eq!(outcome(cuMemFreeAsync(from, null_mut())).unwrap_err().kind, UseAfterFree);
}

#[test]
fn launch_limits() {
    for (name, shape) in [
        ("read_past_end", Shape { block: [1025, 1, 1], ..SHAPE }),
        ("read_past_end", Shape { block: [64, 17, 1], ..SHAPE }),
        ("bounded", Shape { block: [65, 1, 1], ..SHAPE }),
        ("bounded", Shape { block: [64, 0, 1], ..SHAPE }),
        ("bounded", Shape { grid: [0, 1, 1], ..SHAPE }),
        ("bounded", Shape { grid: [1, 65_536, 1], ..SHAPE }),
        ("bounded", Shape { grid: [1, 1, 65_536], ..SHAPE }),
        ("bounded", Shape { shared: (48 << 10) + 1, ..SHAPE }),
        ("race_in_warp", Shape { shared: 48 << 10, ..SHAPE }),
    ] {
        assert_eq!(run(name, shape, 0).unwrap_err().kind, LaunchLimit);
    }
    assert_eq!(run("bounded", Shape { shared: 252, ..SHAPE }, 0).unwrap_err().kind, OutOfBounds);
    let largest = Shape { grid: [2, 65_535, 1], shared: 48 << 10, ..SHAPE };
    assert_eq!(run("bounded", largest, 0).unwrap(), input());
}

#[test]
fn unknown_instruction_or_modifier() {
    assert_eq!(run("unknown_instruction", SHAPE, 0).unwrap_err().kind, UnknownInstruction);
    let ptx = CString::new(PTX.to_str().unwrap().replace("add.s64", "add.cc.s64")).unwrap();
    assert_eq!(launch(&ptx, "bounded", SHAPE, (0, 0, 0)).unwrap_err().kind, UnknownInstruction);
}

#[test]
fn blocks_run_out_of_order() {
    let order = upload(&[0; 6]);
    launch(&PTX, "block_order", Shape { grid: [5, 1, 1], ..SHAPE }, (0, order, 0)).unwrap();
    assert_eq!(download::<i32>(order, 6), [5, 3, 1, 4, 2, 0]);
}
