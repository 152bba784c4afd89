//! The threads that help a caller with its work.
//!
//! A caller offers its task to each worker, runs the task itself, and then withdraws every offer
//! that no worker has taken. So it waits only for workers that have begun, and a worker that has no
//! core costs it nothing.
//!
//! Each worker has a mailbox, which goes through these states:
//!
//! ```text
//! EMPTY --caller offers--> address of a Call --worker takes--> TAKEN --worker finishes--> EMPTY
//!                                  |
//!                                  +--caller withdraws--> EMPTY
//! ```

use std::any::Any;
use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{env, hint, ptr};

/// A waiting thread spins for this long, which bridges the gaps between a model's operators.
const SPIN: Duration = Duration::from_micros(50);
/// After spinning, a thread yields until it has waited this long. Any other thread can then have
/// its core, yet no system call is needed to wake it.
const YIELD: Duration = Duration::from_millis(1);
/// After yielding, a caller that waits for a worker to finish sleeps this long between checks. An
/// idle worker parks instead.
const NAP: Duration = Duration::from_micros(20);

/// The one pool that all operators use.
pub(super) static POOL: LazyLock<Pool> = LazyLock::new(|| {
    // `available_parallelism` follows the affinity mask and the cgroup's quota, which candle's
    // count of physical cores ignores.
    let allowed = thread::available_parallelism().map_or(usize::MAX, NonZeroUsize::get);
    let variable = |name| Some(env::var(name).ok()?.parse::<NonZeroUsize>().ok()?.get());
    let threads = variable("CANDLE_NUM_THREADS")
        .or_else(|| variable("RAYON_NUM_THREADS"))
        .unwrap_or_else(|| candle_core::utils::get_num_threads().min(allowed));
    // With more threads than cores, a thread that spins keeps one that has work from running.
    Pool::new(threads, if threads > allowed { Duration::ZERO } else { SPIN })
});

/// A set of worker threads, which live as long as the process.
pub(super) struct Pool {
    workers: Vec<(&'static Mailbox, Thread)>,
    /// Whether a call is using the workers. They help one call at a time.
    has_caller: AtomicBool,
    /// How long a waiting thread spins before it yields.
    spin: Duration,
}

/// The task that a caller offers. It lives on the caller's stack.
struct Call<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    /// The payload of the task's first panic, on any thread.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// A worker's mailbox, which holds [`EMPTY`], [`TAKEN`] or the address of an offered [`Call`]. It
/// is aligned to 128 bytes to avoid false sharing, since a core fetches cache lines in pairs.
#[repr(align(128))]
struct Mailbox(AtomicPtr<()>);

const EMPTY: *mut () = ptr::null_mut();
/// Marks a mailbox whose worker is running the task. The address is odd, so no [`Call`] has it.
const TAKEN: *mut () = ptr::without_provenance_mut(1);

impl Pool {
    /// Starts `threads - 1` workers, since the caller counts as a thread. The pool makes do with
    /// fewer if the system refuses to start them.
    fn new(threads: usize, spin: Duration) -> Self {
        let start = |number| {
            let mailbox = &*Box::leak(Box::new(Mailbox(AtomicPtr::new(EMPTY))));
            let builder = thread::Builder::new().name(format!("decode-{number}"));
            let handle = builder.spawn(move || serve(mailbox, number, spin)).ok()?;
            Some((mailbox, handle.thread().clone()))
        };
        let workers = (1..threads).map_while(start).collect();
        Self { workers, has_caller: AtomicBool::new(false), spin }
    }

    /// The number of threads that can work on a call: the workers and the caller.
    pub(super) fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task(0)` on this thread. Each worker whose number is below `threads` calls `task` with that
    /// number too, if it can begin before `task(0)` ends. So `task(0)` must take all work that is left.
    ///
    /// While the workers are in use, another caller or a nested call runs `task(0)` alone. A panic
    /// on any thread is resumed on the caller's, and does not affect later calls.
    pub(super) fn run(&self, threads: usize, task: &(dyn Fn(usize) + Sync)) {
        if threads < 2 || self.has_caller.swap(true, Acquire) {
            return task(0);
        }
        let call = Call { task, panic: Mutex::new(None) };
        let offer = ptr::from_ref(&call).cast::<()>().cast_mut();
        let helpers = &self.workers[..self.workers.len().min(threads - 1)];
        for (Mailbox(mailbox), worker) in helpers {
            mailbox.store(offer, Release);
            worker.unpark();
        }
        // `Call::run` catches panics, because `call` must stay alive while a worker can reach it.
        call.run(0);
        for (Mailbox(mailbox), _) in helpers {
            // This withdraws the offer. It fails if the worker has taken it and so changed the
            // mailbox.
            _ = mailbox.compare_exchange(offer, EMPTY, Relaxed, Relaxed);
        }
        for (Mailbox(mailbox), _) in helpers {
            wait_until(|| mailbox.load(Acquire) == EMPTY, self.spin, || thread::sleep(NAP));
        }
        self.has_caller.store(false, Release);
        if let Some(payload) = call.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    }
}

impl Call<'_> {
    /// Runs the task as thread number `thread`. It never unwinds, and keeps the first panic for the
    /// caller.
    fn run(&self, thread: usize) {
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| (self.task)(thread))) {
            match &mut *self.panic.lock().unwrap_or_else(PoisonError::into_inner) {
                // Dropping a payload could panic again.
                Some(_) => std::mem::forget(payload),
                first => *first = Some(payload),
            }
        }
    }
}

/// A worker's main loop: it waits for an offer, takes it, runs it, and empties the mailbox.
fn serve(Mailbox(mailbox): &Mailbox, number: usize, spin: Duration) {
    // This honours `CANDLE_CPU_MASK` and `CANDLE_CPU_AFFINITY`, and asks macOS for a performance core.
    candle_core::utils::set_thread_affinity();
    loop {
        wait_until(|| mailbox.load(Relaxed) != EMPTY, spin, thread::park);
        let take = |offer| (offer != EMPTY).then_some(TAKEN);
        if let Ok(offer) = mailbox.fetch_update(Acquire, Relaxed, take) {
            // SAFETY: only this thread stores `TAKEN`, so the mailbox held an offer. Its caller can no
            // longer withdraw it, and keeps the call and its task alive until the mailbox is empty again.
            unsafe { &*offer.cast::<Call<'_>>() }.run(number);
            mailbox.store(EMPTY, Release);
        }
    }
}

/// Polls `is_done` until it is true. Between polls it spins until `spin` has passed, then yields
/// until [`YIELD`] has passed, and from then on calls `sleep`.
fn wait_until(is_done: impl Fn() -> bool, spin: Duration, sleep: impl Fn()) {
    if is_done() {
        return;
    }
    let start = Instant::now();
    while !is_done() {
        match start.elapsed() {
            waited if waited < spin => hint::spin_loop(),
            waited if waited < YIELD => thread::yield_now(),
            _ => sleep(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicUsize;

    use super::*;

    /// Runs a task that ends only if `threads` threads take part, and returns their numbers.
    fn meet(pool: &Pool, threads: usize) -> Vec<usize> {
        let everyone = Barrier::new(threads);
        let numbers = Mutex::new(Vec::new());
        pool.run(threads, &|number| {
            everyone.wait();
            numbers.lock().unwrap().push(number);
        });
        let mut numbers = numbers.into_inner().unwrap();
        numbers.sort_unstable();
        numbers
    }

    #[test]
    fn the_workers_that_were_asked_take_part_awake_or_asleep() {
        let pool = Pool::new(4, SPIN);
        assert_eq!(meet(&pool, 4), [0, 1, 2, 3]);
        assert_eq!(meet(&pool, 2), [0, 1]);
        thread::sleep(20 * YIELD);
        assert_eq!(meet(&pool, 4), [0, 1, 2, 3]);
    }

    #[test]
    fn a_call_does_not_wait_for_a_worker_that_never_comes() {
        let mut pool = Pool::new(1, SPIN);
        let mailbox = &*Box::leak(Box::new(Mailbox(AtomicPtr::new(EMPTY))));
        pool.workers.push((mailbox, thread::current()));
        let was_offered = AtomicBool::new(false);
        pool.run(2, &|_| was_offered.store(mailbox.0.load(Relaxed) != EMPTY, Relaxed));
        assert!(was_offered.into_inner() && mailbox.0.load(Relaxed) == EMPTY);
    }

    #[test]
    fn a_call_waits_for_a_slow_worker_that_has_begun() {
        let pool = Pool::new(2, SPIN);
        let both = Barrier::new(2);
        let has_ended = AtomicBool::new(false);
        pool.run(2, &|number| {
            both.wait();
            if number == 1 {
                thread::sleep(20 * YIELD);
                has_ended.store(true, Relaxed);
            }
        });
        assert!(has_ended.into_inner());
    }

    #[test]
    fn nested_calls_and_second_callers_run_alone() {
        let pool = Pool::new(2, SPIN);
        let both = Barrier::new(2);
        let numbers = Mutex::new(Vec::new());
        let call = || pool.run(2, &|number| numbers.lock().unwrap().push(number));
        pool.run(2, &|_| {
            both.wait();
            call();
            thread::scope(|scope| _ = scope.spawn(call));
        });
        assert_eq!(numbers.into_inner().unwrap(), [0; 4]);
    }

    #[test]
    fn a_panic_on_any_thread_spoils_only_its_own_call() {
        let pool = Pool::new(3, SPIN);
        for panicking in [&[0][..], &[2], &[0, 1, 2]] {
            let everyone = Barrier::new(3);
            let task = |number| {
                everyone.wait();
                if panicking.contains(&number) {
                    panic::resume_unwind(Box::new(number));
                }
            };
            let payload = panic::catch_unwind(AssertUnwindSafe(|| pool.run(3, &task))).unwrap_err();
            assert!(panicking.contains(payload.downcast_ref::<usize>().unwrap()));
            assert_eq!(meet(&pool, 3), [0, 1, 2]);
        }
    }

    #[test]
    fn racing_callers_each_get_all_their_work_done_once() {
        let pool = Pool::new(5, Duration::ZERO);
        let call = |items: usize| {
            let next = AtomicUsize::new(0);
            let sum = AtomicUsize::new(0);
            pool.run(5, &|_| {
                let claim = || Some(next.fetch_add(1, Relaxed)).filter(|&item| item < items);
                sum.fetch_add(std::iter::from_fn(claim).sum(), Relaxed);
            });
            assert_eq!(sum.into_inner(), (0..items).sum::<usize>());
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| (0..2000).for_each(call))));
    }
}
