//! Global memory, and which of its bytes have been written.
//!
//! A device address is an allocation's number above an offset. Numbers are never reused and
//! allocations lie far apart, so a stale or stray pointer cannot land in live memory.

use crate::fault::{Result, fail};
use std::collections::{BTreeMap, BTreeSet};
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

pub const CAPACITY: usize = 16 << 30;
pub const OFFSET_BITS: u32 = 36;
pub const OFFSET_MASK: u64 = (1 << OFFSET_BITS) - 1;
/// Lower numbers are left for null and for the other spaces' generic addresses.
const FIRST_NUMBER: u64 = 16;

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(FIRST_NUMBER);
static LIVE: RwLock<BTreeMap<u64, Arc<Allocation>>> = RwLock::new(BTreeMap::new());

/// The numbers of the allocations that graphs make.
static RESERVED: RwLock<BTreeSet<u64>> = RwLock::new(BTreeSet::new());

/// Zeroed memory that costs nothing until it is touched.
struct Pages {
    start: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread. As on a card, callers order their own accesses to it.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    fn new(len: usize) -> Option<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping aliases nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start: start.cast(), len })
    }

    fn zero(&self) {
        // SAFETY: the range is this private mapping, which Linux refills with zeros on demand.
        let status = unsafe { libc::madvise(self.start.cast(), self.len, libc::MADV_DONTNEED) };
        assert_eq!(status, 0);
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and every `Span` of it has gone.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

struct Allocation {
    data: Pages,
    /// A byte, 0 or 1, for each byte of data.
    state: Pages,
    /// The state that means "written". A write of the whole allocation makes it 0, so that
    /// recording such a write touches no pages.
    written: AtomicU8,
}

fn map(number: u64, len: usize) -> Option<()> {
    if len > CAPACITY {
        return None;
    }
    let (data, state) = (Pages::new(len)?, Pages::new(len)?);
    LIVE.write().unwrap().insert(number, Arc::new(Allocation { data, state, written: 1.into() }));
    Some(())
}

pub fn allocate(len: usize) -> Option<u64> {
    let number = NEXT_NUMBER.fetch_add(1, Relaxed);
    map(number, len).map(|()| number << OFFSET_BITS)
}

/// An address for a graph's allocation, without memory.
pub fn reserve() -> u64 {
    let number = NEXT_NUMBER.fetch_add(1, Relaxed);
    RESERVED.write().unwrap().insert(number);
    number << OFFSET_BITS
}

/// Puts fresh, uninitialised memory behind a reserved address.
pub fn map_reserved(address: u64, len: usize) -> Result<()> {
    if map(address >> OFFSET_BITS, len).is_none() {
        fail!(LaunchLimit, "an allocation of {len} bytes");
    }
    Ok(())
}

pub fn is_live(address: u64) -> bool {
    LIVE.read().unwrap().contains_key(&(address >> OFFSET_BITS))
}

pub fn is_reserved(address: u64) -> bool {
    RESERVED.read().unwrap().contains(&(address >> OFFSET_BITS))
}

pub fn free(address: u64) -> Result<()> {
    let number = address >> OFFSET_BITS;
    if address & OFFSET_MASK != 0 || LIVE.write().unwrap().remove(&number).is_none() {
        fail!(UseAfterFree, "free of {address:#x}, which is not a live allocation");
    }
    Ok(())
}

/// A range within an allocation, which it keeps mapped.
pub struct Span {
    owner: Arc<Allocation>,
    data: *mut u8,
    state: *mut u8,
    len: usize,
    written: u8,
}

impl Span {
    /// The whole allocation that `address` points into.
    pub fn around(address: u64) -> Result<Self> {
        let number = address >> OFFSET_BITS;
        let Some(owner) = LIVE.read().unwrap().get(&number).cloned() else {
            let issued = (FIRST_NUMBER..NEXT_NUMBER.load(Relaxed)).contains(&number);
            if issued && address & OFFSET_MASK < CAPACITY as u64 {
                fail!(UseAfterFree, "{address:#x} has been freed");
            }
            fail!(OutOfBounds, "{address:#x} is in no allocation");
        };
        let (data, state, len) = (owner.data.start, owner.state.start, owner.data.len);
        Ok(Self { written: owner.written.load(Relaxed), owner, data, state, len })
    }

    pub fn new(address: u64, len: usize) -> Result<Self> {
        let all = Self::around(address)?;
        let offset = (address & OFFSET_MASK) as usize;
        all.check(offset, len)?;
        let (data, state) = (all.data.wrapping_add(offset), all.state.wrapping_add(offset));
        Ok(Self { data, state, len, ..all })
    }

    #[inline(always)]
    fn check(&self, offset: usize, len: usize) -> Result<()> {
        if offset.saturating_add(len) > self.len {
            return self.out_of_bounds(offset, len);
        }
        Ok(())
    }

    #[cold]
    fn out_of_bounds(&self, offset: usize, len: usize) -> Result<()> {
        if offset > CAPACITY {
            fail!(OutOfBounds, "{} bytes before an allocation", (1 << OFFSET_BITS) - offset);
        }
        fail!(OutOfBounds, "{len} bytes at offset {offset} of {} in global memory", self.len)
    }

    /// Where to read `len` bytes, at most 16, all of which must have been written.
    #[inline(always)]
    pub fn readable(&self, offset: usize, len: usize) -> Result<*mut u8> {
        self.check(offset, len)?;
        // SAFETY: the range was just checked.
        let state = unsafe { std::slice::from_raw_parts(self.state.add(offset), len) };
        if state != &[self.written; 16][..len] {
            fail!(Uninitialised, "{} bytes at offset {} in global memory", { len }, { offset });
        }
        Ok(self.data.wrapping_add(offset))
    }

    /// Where to write `len` bytes, which count as written from now on.
    #[inline(always)]
    pub fn writable(&self, offset: usize, len: usize) -> Result<*mut u8> {
        self.check(offset, len)?;
        // SAFETY: the range was just checked.
        unsafe { self.state.add(offset).write_bytes(self.written, len) };
        Ok(self.data.wrapping_add(offset))
    }

    fn is_whole(&self) -> bool {
        self.len == self.owner.data.len
    }

    fn mark_written(&self) {
        if self.is_whole() {
            self.owner.state.zero();
            self.owner.written.store(0, Relaxed);
        } else {
            // SAFETY: a span lies within its allocation.
            unsafe { self.state.write_bytes(self.written, self.len) };
        }
    }

    pub fn fill(self, byte: u8) {
        if byte == 0 && self.is_whole() {
            self.owner.data.zero();
        } else {
            // SAFETY: a span lies within its allocation.
            unsafe { self.data.write_bytes(byte, self.len) };
        }
        self.mark_written();
    }

    pub fn upload(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: a span lies within its allocation, to which the host has no pointer.
        unsafe { self.data.copy_from_nonoverlapping(bytes.as_ptr(), self.len) };
        self.mark_written();
    }

    /// # Safety
    /// `host` must have room for the span.
    pub unsafe fn download(self, host: *mut u8) {
        // SAFETY: a span lies within its allocation, and the caller vouches for `host`.
        unsafe { host.copy_from_nonoverlapping(self.data, self.len) };
    }

    pub fn copy_from(self, source: Span) {
        assert_eq!(source.len, self.len);
        // SAFETY: both spans lie within their allocations, and `copy_from` allows overlap.
        let state = unsafe {
            self.data.copy_from(source.data, self.len);
            self.state.copy_from(source.state, self.len);
            std::slice::from_raw_parts_mut(self.state, self.len)
        };
        if self.written != source.written {
            state.iter_mut().for_each(|state| *state ^= 1);
        }
    }
}
