//! Failures that a test plants, to see what a program makes of them.

use std::cell::Cell;

/// The countdown that never ends.
const NEVER: u64 = u64::MAX;

thread_local! {
    static COUNTDOWN: Cell<u64> = const { Cell::new(NEVER) };
}

/// Lets `countdown` more of the calling thread's launches, allocations, memsets and copies succeed,
/// and fails the one after them. `u64::MAX` fails none. Returns what was left of the earlier
/// countdown, which is `u64::MAX` once it has caused its failure.
#[unsafe(no_mangle)]
pub extern "C" fn stand_in_fail_after(countdown: u64) -> u64 {
    COUNTDOWN.replace(countdown)
}

/// Counts one request, and tells whether it has to fail.
pub(super) fn must_fail() -> bool {
    let left = COUNTDOWN.get();
    if left != NEVER {
        COUNTDOWN.set(left.checked_sub(1).unwrap_or(NEVER));
    }
    left == 0
}
