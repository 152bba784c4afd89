//! Counts the calls of candle's quantized GPU kernels, so that a pass that uses them is not
//! replayed.
//!
//! Those kernels keep scratch memory that is freed and allocated anew when it has to grow, while a
//! graph would keep its old address.

use std::cell::Cell;

thread_local! {
    static USES: Cell<u64> = const { Cell::new(0) };
}

/// Counts one use of those kernels on this thread.
pub(crate) fn note_use() {
    USES.set(USES.get() + 1);
}

/// How many uses this thread has counted so far.
pub(crate) fn uses() -> u64 {
    USES.get()
}
