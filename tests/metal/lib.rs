//! The library as `build.rs` assembles it, and the switches by which the suite steers its stand-in.

// The library's unit tests are for its own package. `--all-targets` would run them here too.
#[cfg(not(test))]
pub mod stand_in;
#[cfg(not(test))]
include!(concat!(env!("OUT_DIR"), "/src/lib.rs"));
