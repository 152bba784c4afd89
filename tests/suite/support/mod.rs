//! What the tests share: where they run, their data, their views and their references.

pub mod allocator;
pub mod attention;
pub mod data;
pub mod driver;
pub mod ranking;
pub mod rows;
pub mod sampling;
pub mod serving;
pub mod views;

use std::fmt::{Debug, Display};

use candle_core::{DType, Device, Result};
use candle_decode::InstructionSet;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, RngSeed, TestRunner};

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// Runs `test` on each GPU back end that is compiled in.
pub fn on_every_gpu(test: impl Fn(&Device) -> Result<()>) {
    assert!(
        cfg!(any(feature = "cuda", feature = "metal", metal_stand_in))
            || std::env::var_os("SUITE_GPU_ONLY").is_none(),
        "SUITE_GPU_ONLY is set, but this build has no GPU back end, so nothing would be tested"
    );
    if cfg!(feature = "cuda") {
        println!("on CUDA");
        Device::new_cuda(0).and_then(|device| test(&device)).unwrap();
    }
    if cfg!(feature = "metal") {
        println!("on Metal");
        Device::new_metal(0).and_then(|device| test(&device)).unwrap();
    }
    if cfg!(metal_stand_in) {
        println!("on the stand-in for Metal");
        assert_ne!(InstructionSet::active(), InstructionSet::Scalar, "this would test the CPU");
        test(&Device::Cpu).unwrap();
    }
}

/// Runs `work` on the CPU's kernels, as a reference for a GPU's.
#[allow(dead_code, reason = "only the tests of GPUs compare with it")]
pub fn on_the_cpu<R>(work: impl FnOnce(&Device) -> R) -> R {
    InstructionSet::Scalar.scope(|| work(&Device::Cpu)).expect("every processor has it")
}

/// Whether the CPU's own kernels run on `device` now, and not the stand-in for Metal.
pub fn on_the_host(device: &Device) -> bool {
    device.is_cpu() && (!cfg!(metal_stand_in) || InstructionSet::active() == InstructionSet::Scalar)
}

/// `SUITE_GPU_ONLY` leaves the CPU out, for a run that has covered it in another build.
fn on_every_gpu_and(sets: usize, test: impl Fn(&Device) -> Result<()>) {
    if std::env::var_os("SUITE_GPU_ONLY").is_none() {
        for set in InstructionSet::available().take(sets) {
            println!("with {set:?}");
            set.scope(|| test(&Device::Cpu)).expect("an available set").unwrap();
        }
    }
    on_every_gpu(test);
}

/// Runs `test` once per device, for code that does not depend on the instruction set.
pub fn on_every_device(test: impl Fn(&Device) -> Result<()>) {
    on_every_gpu_and(1, test);
}

/// Runs `test` once per GPU and per instruction set.
pub fn on_every_target(test: impl Fn(&Device) -> Result<()>) {
    on_every_gpu_and(usize::MAX, test);
}

/// [`on_every_target`] without the GPUs, for what only the CPU's kernels do.
pub fn on_every_instruction_set(test: impl Fn(&Device) -> Result<()>) {
    on_every_target(|device| if on_the_host(device) { test(device) } else { Ok(()) });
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
        // The default, ChaCha, is very slow in a dependency that is not optimised.
        rng_algorithm: RngAlgorithm::XorShift,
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

/// The dtypes of whole bytes that candle can make on `device` and read back.
pub fn byte_dtypes(device: &Device) -> Vec<DType> {
    use DType::*;
    let everywhere = [U8, F8E4M3, I16, F16, BF16, U32, I32, F32, I64, F64];
    everywhere.into_iter().chain(device.is_cpu().then_some(F8E8M0)).collect()
}
