//! Shared memory, with the record of accesses that finds races and uninitialised reads.
//!
//! A race is judged by the barriers between two accesses, not by the order in which they happened
//! to run, so one schedule finds it.

use super::access::Mode;
use crate::fault::{Result, fail};
use crate::ptx::{Layout, SHARED_OFFSET_BITS};

/// The latest accesses of one kind to a byte that no barrier separates from each other.
#[derive(Clone, Copy, Default, PartialEq)]
struct Stamp {
    time: u32,
    warp: u32,
    lanes: u32,
}

const MANY_WARPS: u32 = u32::MAX;
/// The time of a write by a copy that its thread has not yet waited for.
const UNFINISHED: u32 = u32::MAX;

/// Lanes of one warp that make an access together.
#[derive(Clone, Copy)]
pub struct Threads {
    pub warp: usize,
    pub lanes: u32,
}

impl Threads {
    pub fn one(warp: usize, lane: usize) -> Self {
        Self { warp, lanes: 1 << lane }
    }
}

/// Why an access is refused.
enum Hazard {
    Uninitialised,
    UnfinishedCopy,
    /// With another thread's access of this kind.
    Race(Mode),
}

/// A stamp for each `Mode`.
type History = [Stamp; 3];

#[derive(Default)]
struct Clock {
    /// Ticks at every barrier.
    now: u32,
    block_start: u32,
    block_barrier: u32,
    /// For each warp, the masks of its barriers, each with the latest time.
    warp_barriers: [Vec<(u32, u32)>; 32],
}

impl Clock {
    #[inline(always)]
    fn is_ordered(&self, earlier: Stamp, now: Stamp) -> bool {
        let covers = |&(mask, time): &(u32, u32)| {
            time > earlier.time && (earlier.lanes | now.lanes) & !mask == 0
        };
        earlier.time < self.block_barrier
            || (earlier.warp == now.warp
                && (earlier.lanes == now.lanes
                    || self.warp_barriers[now.warp as usize].iter().any(covers)))
    }

    #[inline(always)]
    fn record(
        &self,
        history: &mut History,
        mode: Mode,
        now: Stamp,
    ) -> std::result::Result<(), Hazard> {
        if history[Mode::Write as usize].time == UNFINISHED {
            return Err(Hazard::UnfinishedCopy);
        }
        for other in [Mode::Write, Mode::Read, Mode::Atomic] {
            if (other != mode || mode == Mode::Write)
                && !self.is_ordered(history[other as usize], now)
            {
                return Err(Hazard::Race(other));
            }
        }
        if mode != Mode::Write && history[Mode::Write as usize].time < self.block_start {
            return Err(Hazard::Uninitialised);
        }
        let stamp = &mut history[mode as usize];
        *stamp = if self.is_ordered(*stamp, now) {
            now
        } else if stamp.warp == now.warp {
            Stamp { lanes: stamp.lanes | now.lanes, ..now }
        } else {
            Stamp { warp: MANY_WARPS, ..now }
        };
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Variable {
    /// The offset that its first byte has in an address.
    bias: usize,
    start: usize,
    size: usize,
}

pub struct Shared {
    variables: Vec<Variable>,
    data: Vec<u8>,
    /// One for each unit of `1 << unit_bits` bytes. Units start large, which is faster, and are
    /// split when a smaller access comes.
    histories: Vec<History>,
    unit_bits: u32,
    clock: Clock,
}

impl Shared {
    pub fn new(fixed: &[Layout], dynamic: usize) -> Self {
        let unnamed = [0, dynamic].map(|size| Layout { size, align: 0 });
        let (mut variables, mut end) = (Vec::new(), 0);
        for &Layout { size, align } in unnamed.iter().chain(fixed) {
            variables.push(Variable { bias: align, start: end + align % 16, size });
            end = (end + align % 16 + size).next_multiple_of(16);
        }
        let histories = vec![History::default(); end / 16];
        Self { variables, data: vec![0; end], histories, unit_bits: 4, clock: Clock::default() }
    }

    pub fn start_block(&mut self) {
        self.block_barrier();
        self.clock.block_start = self.clock.now;
    }

    pub fn block_barrier(&mut self) {
        self.clock.now += 1;
        self.clock.block_barrier = self.clock.now;
    }

    pub fn warp_barrier(&mut self, warp: usize, mask: u32) {
        self.clock.now += 1;
        let barriers = &mut self.clock.warp_barriers[warp];
        barriers.retain(|barrier| barrier.0 & !mask != 0 && barrier.1 > self.clock.block_barrier);
        barriers.push((mask, self.clock.now));
    }

    #[cold]
    fn split_units(&mut self) {
        self.histories = self.histories.iter().flat_map(|&history| [history; 2]).collect();
        self.unit_bits -= 1;
    }

    /// Where an access lies in `data`.
    #[inline(always)]
    fn find(&mut self, address: u32, len: usize) -> Result<usize> {
        let Some(&Variable { bias, start, size }) =
            self.variables.get((address >> SHARED_OFFSET_BITS) as usize)
        else {
            fail!(OutOfBounds, "{address:#x} is in no shared variable");
        };
        let offset = (address % (1 << SHARED_OFFSET_BITS)) as isize - bias as isize;
        if offset < 0 || offset as usize + len > size {
            fail!(OutOfBounds, "{len} bytes at offset {offset} of {size} in shared memory");
        }
        while len < 1 << self.unit_bits {
            self.split_units();
        }
        Ok(start + offset as usize)
    }

    /// Checks and records an aligned access, and returns where its bytes are.
    #[inline(always)]
    pub fn locate(&mut self, address: u32, len: usize, by: Threads, mode: Mode) -> Result<*mut u8> {
        let at = self.find(address, len)?;
        let now = Stamp { time: self.clock.now, warp: by.warp as u32, lanes: by.lanes };
        for history in &mut self.histories[at >> self.unit_bits..(at + len) >> self.unit_bits] {
            match self.clock.record(history, mode, now) {
                Ok(()) => {}
                Err(Hazard::Uninitialised) => fail!(Uninitialised, "byte {at} of shared memory"),
                Err(Hazard::UnfinishedCopy) => fail!(
                    UnfinishedCopy,
                    "a {mode:?} at byte {at} of shared memory, before the wait for its copy"
                ),
                Err(Hazard::Race(other)) => fail!(
                    Race,
                    "no barrier between this {mode:?} and another thread's {other:?} \
                     at byte {at} of shared memory"
                ),
            }
        }
        Ok(self.data[at..at + len].as_mut_ptr())
    }

    /// [`Self::locate`] for a write, after which the bytes are closed until [`Self::finish_copy`].
    pub fn start_copy(&mut self, address: u32, len: usize, by: Threads) -> Result<*mut u8> {
        let bytes = self.locate(address, len, by, Mode::Write)?;
        self.stamp_write(address, len, by, UNFINISHED).map(|()| bytes)
    }

    pub fn finish_copy(&mut self, address: u32, len: usize, by: Threads) -> Result<()> {
        self.stamp_write(address, len, by, self.clock.now)
    }

    fn stamp_write(&mut self, address: u32, len: usize, by: Threads, time: u32) -> Result<()> {
        let at = self.find(address, len)?;
        for history in &mut self.histories[at >> self.unit_bits..(at + len) >> self.unit_bits] {
            history[Mode::Write as usize] = Stamp { time, warp: by.warp as u32, lanes: by.lanes };
        }
        Ok(())
    }
}
