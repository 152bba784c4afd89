//! Allocation and copies.

use super::*;
use crate::memory::{self, Span};

/// An empty range is valid at any address: an empty allocation is a null pointer.
fn with_span(
    what: &str,
    address: u64,
    len: usize,
    f: impl FnOnce(Span) -> Result<(), Fault>,
) -> Result<(), Fault> {
    if len == 0 {
        return Ok(());
    }
    Span::new(address, len).and_then(f).map_err(|fault| fault.within(what))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemAllocAsync(out: *mut u64, len: usize, _stream: Handle) -> Status {
    if must_fail() {
        return OUT_OF_MEMORY;
    }
    count(Counter::Allocations, 1);
    let mut address = 0;
    let status = match len {
        0 => SUCCESS,
        _ => capture_allocation(&mut address, len).unwrap_or_else(|| {
            let allocated = memory::allocate(len).inspect(|&allocated| address = allocated);
            allocated.map_or(OUT_OF_MEMORY, |_| SUCCESS)
        }),
    };
    // SAFETY: the caller gives room for the result.
    unsafe { out.write(address) };
    status
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(address: u64, _stream: Handle) -> Status {
    if address == 0 {
        return SUCCESS;
    }
    capture_free(address).unwrap_or_else(|| {
        // A graph's allocation does not exist before a replay has made it.
        match memory::is_reserved(address) && !memory::is_live(address) {
            true => INVALID_VALUE,
            false => report(memory::free(address)),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(to: u64, byte: u8, len: usize, _stream: Handle) -> Status {
    if must_fail() {
        return OUT_OF_MEMORY;
    }
    enqueue(move || {
        with_span("memset", to, len, |to| {
            to.fill(byte);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const u8,
    len: usize,
    _stream: Handle,
) -> Status {
    if must_fail() {
        return OUT_OF_MEMORY;
    }
    count(Counter::Uploads, 1);
    capture_host_copy().unwrap_or_else(|| {
        report(with_span("copy to the device", to, len, |to| {
            // SAFETY: the caller gives `len` bytes.
            to.upload(unsafe { std::slice::from_raw_parts(from, len) });
            Ok(())
        }))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: u64,
    len: usize,
    _stream: Handle,
) -> Status {
    if must_fail() {
        return OUT_OF_MEMORY;
    }
    count(Counter::Downloads, 1);
    count(Counter::DownloadedBytes, len as u64);
    capture_host_copy().unwrap_or_else(|| {
        report(with_span("copy to the host", from, len, |from| {
            // SAFETY: the caller gives room for `len` bytes.
            unsafe { from.download(to) };
            Ok(())
        }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, _stream: Handle) -> Status {
    if must_fail() {
        return OUT_OF_MEMORY;
    }
    count(Counter::DeviceCopies, 1);
    enqueue(move || {
        with_span("copy on the device", to, len, |to| {
            Span::new(from, len).map(|from| to.copy_from(from))
        })
    })
}

// cudarc refers to these, but calls them only on a device without memory pools.
returning!(NOT_SUPPORTED => cuMemAlloc_v2 cuMemFree_v2);
