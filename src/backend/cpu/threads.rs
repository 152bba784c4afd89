//! Three ways to spread work over the pool's threads. In each, the others take over the share of a thread
//! that never comes.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use candle_core::Result;

use super::pool::POOL;

/// A call that does less work stays on the calling thread: it ends before another could help.
/// Work is counted in bytes that a copy would move in the same time.
const THREADED_WORK: usize = 96 << 10;
const PIECES_PER_THREAD: usize = 8;

/// Calls `task` on disjoint ranges that cover `0..items`, on several threads if `work` is large. It
/// allocates nothing.
pub(crate) fn split(items: usize, work: usize, task: impl Fn(Range<usize>) + Sync) {
    let threads = threads_for(work).min(items).min(work / (THREADED_WORK / 2));
    if threads < 2 {
        return task(0..items);
    }
    if work / threads >= 16 * THREADED_WORK {
        // Long enough for a late or slow thread to matter more than which cache holds the data.
        let (next, piece) = (AtomicUsize::new(0), items.div_ceil(PIECES_PER_THREAD * threads));
        let claim = || Some(next.fetch_add(piece, Relaxed)).filter(|&start| start < items);
        return POOL.run(threads, &|_| {
            std::iter::from_fn(claim).for_each(|start| task(start..items.min(start + piece)));
        });
    }
    // Each thread begins with its own share, which its cache may hold from the last call.
    let (shares, taken) = (threads.min(u64::BITS as usize), AtomicU64::new(0));
    POOL.run(shares, &|own| {
        let mut share = own;
        while share < shares {
            if taken.fetch_or(1 << share, Relaxed) & 1 << share == 0 {
                task(share * items / shares..(share + 1) * items / shares);
            }
            share = taken.load(Relaxed).trailing_ones() as usize;
        }
    });
}

/// The most threads that [`distribute`] and [`distribute_ranges`] use for this much work.
pub(crate) fn threads_for(work: usize) -> usize {
    if work < THREADED_WORK { 1 } else { POOL.threads() }
}

/// Calls `task` on each item, on whichever thread is free first, which suits items of unequal cost.
///
/// If `task` fails, other items may be left undone.
pub(crate) fn distribute<I: ExactSizeIterator + Send>(
    mut items: I,
    work: usize,
    task: impl Fn(I::Item) -> Result<()> + Sync,
) -> Result<()> {
    let threads = threads_for(work).min(items.len());
    if threads < 2 {
        return items.try_for_each(task);
    }
    let (items, failure) = (Mutex::new(items), OnceLock::new());
    POOL.run(threads, &|_| {
        if let Err(error) = std::iter::from_fn(|| items.lock().ok()?.next()).try_for_each(&task) {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Calls `task` once on each thread that takes part, with its share of `0..items`. A thread goes through
/// a run of its own, then takes over half of another's. That suits short items that adjoin in memory.
///
/// Unless `task` fails, it must take all of its claims.
pub(crate) fn distribute_ranges(
    items: usize,
    work: usize,
    task: impl Fn(Claims<'_>) -> Result<()> + Sync,
) -> Result<()> {
    let threads = threads_for(work).min(items);
    if threads < 2 {
        return task(Claims { runs: &[Run(Mutex::new(0..items))], own: 0 });
    }
    let run = |index| Run(Mutex::new(index * items / threads..(index + 1) * items / threads));
    let (runs, failure): (Vec<_>, _) = ((0..threads).map(run).collect(), OnceLock::new());
    POOL.run(threads, &|own| {
        if let Err(error) = task(Claims { runs: &runs, own }) {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// The items that a thread has yet to start, alone in the pair of cache lines that a core fetches.
#[repr(align(128))]
struct Run(Mutex<Range<usize>>);

/// Items that no other thread gets. Nearly each is the one after the last.
pub(crate) struct Claims<'a> {
    runs: &'a [Run],
    own: usize,
}

impl Iterator for Claims<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let Run(own) = &self.runs[self.own];
        if let Some(item) = own.lock().ok()?.next() {
            return Some(item);
        }
        let mut others = self.runs[self.own + 1..].iter().chain(&self.runs[..self.own]);
        let mut taken = others.find_map(|Run(other)| {
            let mut other = other.lock().ok()?;
            let middle = other.start + other.len() / 2;
            Some(middle..std::mem::replace(&mut other.end, middle)).filter(|half| !half.is_empty())
        })?;
        let item = taken.next();
        *own.lock().ok()? = taken;
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs<const N: usize>(ranges: [Range<usize>; N]) -> [Run; N] {
        ranges.map(|range| Run(Mutex::new(range)))
    }

    #[test]
    fn a_thread_ends_its_own_run_and_then_takes_the_later_half_of_another() {
        let runs = runs([0..5, 5..7, 7..7]);
        let claimed: Vec<_> = Claims { runs: &runs, own: 1 }.collect();
        assert_eq!(claimed, [5, 6, 2, 3, 4, 1, 0]);
    }

    #[test]
    fn racing_threads_claim_each_item_once() {
        for round in 0..200 {
            let runs = &runs([0..round, round..300, 300..300, 300..301]);
            let mut claimed: Vec<_> = std::thread::scope(|scope| {
                let spawn = |own| scope.spawn(move || Claims { runs, own }.collect::<Vec<_>>());
                [0, 1, 2, 3].map(spawn).map(|thread| thread.join().unwrap()).concat()
            });
            claimed.sort_unstable();
            assert!(claimed.into_iter().eq(0..301));
        }
    }
}
