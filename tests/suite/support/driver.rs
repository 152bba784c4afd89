//! What the stand-in driver in `tests/cuda-driver` tells about the calling thread.
#![allow(dead_code, reason = "only a build for CUDA has the stand-in")]

use std::collections::BTreeSet;
use std::ffi::CStr;

/// One of the stand-in's own functions, unless the process has a real driver or none.
///
/// # Safety
/// `F` is the type of that function's pointer.
pub unsafe fn function<F>(name: &CStr) -> Option<F> {
    #[cfg(all(feature = "cuda", target_os = "linux"))]
    {
        use std::ffi::{c_char, c_void};
        unsafe extern "C" {
            fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
        }
        // SAFETY: a null handle searches the whole process.
        let found = unsafe { dlsym(std::ptr::null_mut(), name.as_ptr()) };
        if !found.is_null() {
            // SAFETY: the caller's promise.
            return Some(unsafe { std::mem::transmute_copy(&found) });
        }
    }
    _ = name;
    None
}

pub fn is_stand_in() -> bool {
    // SAFETY: the function is never called.
    unsafe { function::<extern "C" fn(&mut [u64; 8])>(c"stand_in_counts") }.is_some()
}

/// The counts that the stand-in's README lists.
pub fn counts() -> [u64; 8] {
    // SAFETY: the stand-in exports this signature.
    let read = unsafe { function::<extern "C" fn(&mut [u64; 8])>(c"stand_in_counts") };
    let mut counts = [0; 8];
    read.expect("the stand-in driver")(&mut counts);
    counts
}

/// The launches of graphs, the allocations, the gemms and the waits for events.
pub fn graph_counts() -> [u64; 4] {
    // SAFETY: the stand-in exports this signature.
    let read = unsafe { function::<extern "C" fn(&mut [u64; 4])>(c"stand_in_graph_counts") };
    let mut counts = [0; 4];
    read.expect("the stand-in driver")(&mut counts);
    counts
}

/// The result of `work` and, on the stand-in, its launches, as in `gated_F32 sm_75`.
pub fn launched<R, E>(work: impl FnOnce() -> Result<R, E>) -> Result<(R, Option<Vec<String>>), E> {
    // SAFETY: the stand-in exports these signatures.
    let (start, take) = unsafe {
        (
            function::<extern "C" fn()>(c"stand_in_start_log"),
            function::<unsafe extern "C" fn(*mut u8, usize) -> usize>(c"stand_in_take_log"),
        )
    };
    let Some((start, take)) = start.zip(take) else { return Ok((work()?, None)) };
    start();
    let result = work()?;
    let mut log = vec![0; 1 << 20];
    // SAFETY: the buffer has this much room.
    let len = unsafe { take(log.as_mut_ptr(), log.len()) };
    Ok((result, Some(String::from_utf8_lossy(&log[..len]).lines().map(str::to_owned).collect())))
}

/// The result of `work`, which on the stand-in must launch one kernel, whose name starts so.
#[track_caller]
pub fn launching<R>(
    device: &candle_core::Device,
    start: &str,
    work: impl FnOnce() -> candle_core::Result<R>,
) -> candle_core::Result<R> {
    let (result, kernels) = launched(work)?;
    if let Some(kernels) = kernels.filter(|_| device.is_cuda()) {
        assert!(
            matches!(&kernels[..], [only] if only.starts_with(start)),
            "{kernels:?} for {start}"
        );
    }
    Ok(result)
}

/// On the stand-in, the distinct attention kernels among `kernels` are these, in alphabetical order.
#[track_caller]
pub fn assert_attends_with(kernels: Option<Vec<String>>, expected: &[&str]) {
    let Some(kernels) = kernels else { return };
    let names = kernels.iter().filter_map(|kernel| kernel.split(' ').next());
    let found: BTreeSet<_> = names.filter(|name| name.contains("attention")).collect();
    assert_eq!(Vec::from_iter(found), expected);
}
