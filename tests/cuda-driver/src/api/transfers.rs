//! Allocation and copies.

use super::*;
use crate::memory::{self, Span};

/// An empty range is valid at any address: an empty allocation is a null pointer.
fn with_span(
    what: &str,
    address: u64,
    len: usize,
    f: impl FnOnce(Span) -> Result<(), Fault>,
) -> Status {
    if len == 0 {
        return SUCCESS;
    }
    report(Span::new(address, len).and_then(f).map_err(|fault| fault.within(what)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemAllocAsync(out: *mut u64, len: usize, _stream: Handle) -> Status {
    let address = if len == 0 { Some(0) } else { memory::allocate(len) };
    let Some(address) = address else { return OUT_OF_MEMORY };
    // SAFETY: the caller gives room for the result.
    unsafe { out.write(address) };
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(address: u64, _stream: Handle) -> Status {
    if address == 0 { SUCCESS } else { report(memory::free(address)) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(to: u64, byte: u8, len: usize, _stream: Handle) -> Status {
    with_span("memset", to, len, |to| {
        to.fill(byte);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const u8,
    len: usize,
    _stream: Handle,
) -> Status {
    count(Counter::Uploads, 1);
    with_span("copy to the device", to, len, |to| {
        // SAFETY: the caller gives `len` bytes.
        to.upload(unsafe { std::slice::from_raw_parts(from, len) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: u64,
    len: usize,
    _stream: Handle,
) -> Status {
    count(Counter::Downloads, 1);
    count(Counter::DownloadedBytes, len as u64);
    with_span("copy to the host", from, len, |from| {
        // SAFETY: the caller gives room for `len` bytes.
        unsafe { from.download(to) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, _stream: Handle) -> Status {
    count(Counter::DeviceCopies, 1);
    with_span("copy on the device", to, len, |to| {
        Span::new(from, len).map(|from| to.copy_from(from))
    })
}

// cudarc refers to these, but calls them only on a device without memory pools.
returning!(NOT_SUPPORTED => cuMemAlloc_v2 cuMemFree_v2);
