//! Three ways to spread work over candle's threads.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use candle_core::Result;
use candle_core::utils::barrier_pool;

/// A call that does less work stays on the calling thread: it ends before another could help.
/// Work is counted in bytes that a copy would move in the same time.
const THREADED_WORK: usize = 96 << 10;

/// Calls `task` on disjoint ranges that cover `0..items`, on candle's threads if `work` is large.
///
/// `task` must not call back into candle: its pool deadlocks when nested, and a panic poisons it.
pub(crate) fn split(items: usize, work: usize, task: impl Fn(Range<usize>) + Sync) {
    if items < 2 || work < THREADED_WORK {
        return task(0..items);
    }
    let pool = barrier_pool();
    let threads = pool.n_workers() + 1;
    if work / threads >= 16 * THREADED_WORK {
        // Long enough for a late or slow thread to matter more than which cache holds the data.
        return pool.execute_chunked(items, task);
    }
    let shares = threads.min(items).min(2 * work / THREADED_WORK);
    pool.execute(|thread| {
        // The calling thread has the highest number, and should always take part.
        let share = threads - 1 - thread;
        if share < shares {
            task(share * items / shares..(share + 1) * items / shares);
        }
    });
}

/// The most threads that [`share_out`] and [`share_runs`] use for this much work.
pub(crate) fn threads_for(work: usize) -> usize {
    if work < THREADED_WORK { 1 } else { barrier_pool().n_workers() + 1 }
}

/// Calls `task` on each item, on whichever thread is free first, which suits items of unequal cost.
///
/// `task` is bound as that of [`split`] is. If it fails, other items may be left undone.
pub(crate) fn share_out<I: ExactSizeIterator + Send>(
    mut items: I,
    work: usize,
    task: impl Fn(I::Item) -> Result<()> + Sync,
) -> Result<()> {
    if items.len() < 2 || threads_for(work) == 1 {
        return items.try_for_each(task);
    }
    let (items, failure) = (Mutex::new(items), OnceLock::new());
    barrier_pool().execute(|_| {
        if let Err(error) = std::iter::from_fn(|| items.lock().ok()?.next()).try_for_each(&task) {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Calls `task` once on each thread that takes part, with its share of `0..items`. A thread goes through
/// a run of its own, then takes over half of another's. That suits short items that adjoin in memory.
///
/// `task` is bound as that of [`split`] is. Unless it fails, it must take all of its claims.
pub(crate) fn share_runs(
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
    let pool = barrier_pool();
    pool.execute(|thread| {
        // The calling thread has the highest number, and should always take part.
        let own = pool.n_workers() - thread;
        if own < threads
            && let Err(error) = task(Claims { runs: &runs, own })
        {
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
