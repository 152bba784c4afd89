//! The library as `build.rs` assembles it, and the switches by which the suite steers its stand-in.

pub mod stand_in;

include!(concat!(env!("OUT_DIR"), "/src/lib.rs"));
