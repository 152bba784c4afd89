//! Three ways to spread work over the pool's threads.
//!
//! - [`parallel_for`] gives each thread whole ranges of items.
//! - [`distribute`] hands out single items from one queue.
//! - [`distribute_ranges`] gives each thread consecutive items, and balances them by work stealing.
//!
//! A worker may never join a call, so in all three the other threads take over its items.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use candle_core::Result;

use super::pool::POOL;

/// A call with less work than this stays on the calling thread, because it would end before another
/// thread could help. Work is counted in the bytes that a copy would move in the same time.
const THREADED_WORK: usize = 96 << 10;
/// [`parallel_for`] cuts a long call into about this many ranges for each thread.
const PIECES_PER_THREAD: usize = 8;

/// Calls `task` on disjoint ranges that cover `0..items`, on several threads if `work` is large. It
/// allocates nothing.
pub(crate) fn parallel_for(items: usize, work: usize, task: impl Fn(Range<usize>) + Sync) {
    let threads = threads_for(work).min(items).min(work / (THREADED_WORK / 2));
    if threads < 2 {
        return task(0..items);
    }
    if work / threads >= 16 * THREADED_WORK {
        // The call is so long that a late or slow thread matters more than which core's cache holds
        // the data. So the threads claim small pieces from one counter.
        let next = AtomicUsize::new(0);
        let piece = items.div_ceil(PIECES_PER_THREAD * threads);
        let claim = || Some(next.fetch_add(piece, Relaxed)).filter(|&start| start < items);
        return POOL.run(threads, &|_| {
            std::iter::from_fn(claim).for_each(|start| task(start..items.min(start + piece)));
        });
    }
    // The items are cut into one part for each thread, and `taken` has a bit for each part. A
    // thread begins with its own part, which its cache may hold from the last call, and then claims
    // the lowest part that is still free.
    let parts = threads.min(u64::BITS as usize);
    let taken = AtomicU64::new(0);
    POOL.run(parts, &|own| {
        let mut part = own;
        while part < parts {
            let was_free = taken.fetch_or(1 << part, Relaxed) & 1 << part == 0;
            if was_free {
                task(part * items / parts..(part + 1) * items / parts);
            }
            part = taken.load(Relaxed).trailing_ones() as usize;
        }
    });
}

/// The maximum number of threads that [`distribute`] and [`distribute_ranges`] use for this much
/// work.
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
    let items = Mutex::new(items);
    let failure = OnceLock::new();
    POOL.run(threads, &|_| {
        if let Err(error) = std::iter::from_fn(|| items.lock().ok()?.next()).try_for_each(&task) {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Calls `task` once on each thread that takes part, with an iterator that claims items of
/// `0..items`. A thread first goes through a range of its own, and then steals the later half of
/// what another has left. That suits short items that are adjacent in memory.
///
/// Unless `task` fails, it must exhaust the iterator, or some items may be left undone.
pub(crate) fn distribute_ranges(
    items: usize,
    work: usize,
    task: impl Fn(Claims<'_>) -> Result<()> + Sync,
) -> Result<()> {
    let threads = threads_for(work).min(items);
    if threads < 2 {
        return task(Claims { backlogs: &[Backlog(Mutex::new(0..items))], own: 0 });
    }
    let backlog =
        |index| Backlog(Mutex::new(index * items / threads..(index + 1) * items / threads));
    let backlogs: Vec<_> = (0..threads).map(backlog).collect();
    let failure = OnceLock::new();
    POOL.run(threads, &|own| {
        if let Err(error) = task(Claims { backlogs: &backlogs, own }) {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// The items that one thread has yet to start. It is aligned to 128 bytes to avoid false sharing,
/// since a core fetches cache lines in pairs.
#[repr(align(128))]
struct Backlog(Mutex<Range<usize>>);

/// An iterator over the items that one thread claims, which no other thread gets. The items are
/// consecutive, except where the thread steals a new range.
pub(crate) struct Claims<'a> {
    backlogs: &'a [Backlog],
    /// The index of this thread's backlog.
    own: usize,
}

impl Iterator for Claims<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let Backlog(own) = &self.backlogs[self.own];
        if let Some(item) = own.lock().ok()?.next() {
            return Some(item);
        }
        // This thread's backlog is empty, so it steals the later half of the next one that is not.
        let mut others = self.backlogs[self.own + 1..].iter().chain(&self.backlogs[..self.own]);
        let mut taken = others.find_map(|Backlog(other)| {
            let mut other = other.lock().ok()?;
            let middle = other.start + other.len() / 2;
            let end = std::mem::replace(&mut other.end, middle);
            Some(middle..end).filter(|half| !half.is_empty())
        })?;
        let item = taken.next();
        *own.lock().ok()? = taken;
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backlogs<const N: usize>(ranges: [Range<usize>; N]) -> [Backlog; N] {
        ranges.map(|range| Backlog(Mutex::new(range)))
    }

    #[test]
    fn a_thread_ends_its_own_backlog_and_then_takes_the_later_half_of_another() {
        let backlogs = backlogs([0..5, 5..7, 7..7]);
        let claimed: Vec<_> = Claims { backlogs: &backlogs, own: 1 }.collect();
        assert_eq!(claimed, [5, 6, 2, 3, 4, 1, 0]);
    }

    #[test]
    fn racing_threads_claim_each_item_once() {
        for round in 0..200 {
            let backlogs = &backlogs([0..round, round..300, 300..300, 300..301]);
            let mut claimed: Vec<_> = std::thread::scope(|scope| {
                let spawn = |own| scope.spawn(move || Claims { backlogs, own }.collect::<Vec<_>>());
                [0, 1, 2, 3].map(spawn).map(|thread| thread.join().unwrap()).concat()
            });
            claimed.sort_unstable();
            assert!(claimed.into_iter().eq(0..301));
        }
    }
}
