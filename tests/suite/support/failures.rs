//! Plants a failure in the stand-in for CUDA or for Metal.

#[cfg(metal_stand_in)]
pub use candle_decode::stand_in::fail_after;

/// Lets `countdown` more of this thread's launches, allocations and copies succeed, and fails the
/// one after them. Returns what was left of the earlier countdown, which is `None` once it has
/// caused its failure.
#[cfg(not(metal_stand_in))]
pub fn fail_after(countdown: Option<u64>) -> Option<u64> {
    const NEVER: u64 = u64::MAX;
    // SAFETY: the stand-in exports this signature.
    let replace =
        unsafe { super::driver::function::<extern "C" fn(u64) -> u64>(c"stand_in_fail_after") };
    let left = replace.expect("the stand-in driver")(countdown.unwrap_or(NEVER));
    (left != NEVER).then_some(left)
}
