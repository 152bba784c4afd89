//! What the tests share: where they run, their data, their views and their references.

pub mod data;
pub mod ranking;
pub mod rows;
pub mod views;

use std::fmt::{Debug, Display};

use candle_core::{DType, Device, Result};
use candle_decode::InstructionSet;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// Runs `test` once per device, for code that does not depend on the instruction set.
pub fn on_every_device(test: impl Fn(&Device) -> Result<()>) {
    test(&Device::Cpu).unwrap();
}

/// Runs `test` once per device and, on the CPU, per instruction set.
pub fn on_every_target(test: impl Fn(&Device) -> Result<()>) {
    on_every_device(|device| {
        if !device.is_cpu() {
            return test(device);
        }
        InstructionSet::available().try_for_each(|set| {
            println!("with {set:?}");
            set.scope(|| test(device)).expect("an available set")
        })
    });
}

/// A property test with a fixed seed.
pub fn for_all<S: Strategy>(
    cases: u32,
    strategy: S,
    test: impl Fn(S::Value) -> Result<()>,
) -> Result<()> {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |case| Ok(test(case)?));
    outcome.map_err(candle_core::Error::msg)
}

/// The call failed, and its message holds each of `words`.
#[track_caller]
pub fn assert_refused<T: Debug>(result: std::result::Result<T, impl Display>, words: &[&str]) {
    let message = match result {
        Ok(value) => panic!("expected a refusal with {words:?}, got {value:?}"),
        Err(error) => error.to_string(),
    };
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// The dtypes of whole bytes that candle can make on `device`.
pub fn byte_dtypes(_device: &Device) -> Vec<DType> {
    use DType::*;
    vec![U8, F8E4M3, I16, F16, BF16, U32, I32, F32, I64, F64]
}
