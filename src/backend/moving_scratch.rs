//! Tells a graph that its pass has used candle's quantized GPU kernels. They keep scratch memory that is
//! freed when it grows, and a graph would keep its old address.

use std::cell::Cell;

thread_local! {
    static USES: Cell<u64> = const { Cell::new(0) };
}

pub(crate) fn note_use() {
    USES.set(USES.get() + 1);
}

/// The uses on this thread so far.
pub(crate) fn uses() -> u64 {
    USES.get()
}
