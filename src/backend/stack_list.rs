//! A list whose length is known only at run time, and which stays on the stack while it is short.

/// Lends `then` a list of `len` copies of `fill`. Only a list of more than 16 allocates.
#[inline]
pub(super) fn with_list<T: Copy, R>(len: usize, fill: T, then: impl FnOnce(&mut [T]) -> R) -> R {
    // Most calls have few operands, and should not pay for filling the longer array.
    let mut short;
    let mut long;
    let mut on_heap;
    let room: &mut [T] = if len <= 4 {
        short = [fill; 4];
        &mut short
    } else if len <= 16 {
        long = [fill; 16];
        &mut long
    } else {
        on_heap = vec![fill; len];
        &mut on_heap
    };
    then(&mut room[..len])
}
