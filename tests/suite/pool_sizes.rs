//! The pool takes its size once, so each of these tests runs again in processes of its own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Module, Result};
use candle_decode::nn::{Linear, QuantizedLinear};
use candle_decode::{causal_softmax, rms_norm};

use crate::support::attention::{AttentionCase, Share};
use crate::support::data::normal;
use crate::support::rows::bits;

const CPU: &Device = &Device::Cpu;
const IS_CHILD: &str = "SUITE_IS_CHILD";
const ANSWER: &str = "answer: ";

/// In a child, prints what `work` returns. Tells whether this is one.
fn answers_as_child(work: impl FnOnce() -> Result<u64>) -> bool {
    std::env::var_os(IS_CHILD).map(|_| println!("\n{ANSWER}{}", work().unwrap())).is_some()
}

/// The answer of a child that runs `test`, after these arguments of `env`.
fn ask_child(test: &str, prefix: &[&str]) -> u64 {
    let output = Command::new("env")
        .args(["-u", "CANDLE_NUM_THREADS", "-u", "RAYON_NUM_THREADS"])
        .args(prefix)
        .arg(std::env::current_exe().unwrap())
        .args([&format!("pool_sizes::{test}"), "--exact", "--nocapture"])
        .env(IS_CHILD, "1")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    printed.lines().find_map(|line| line.strip_prefix(ANSWER)).unwrap().parse().unwrap()
}

/// A digest of results that are large enough for the pool, and cut up in each of its ways.
fn digest() -> Result<u64> {
    let (x, weight) =
        (normal((70, 1100), DType::F32, 1, CPU)?, normal((900, 1100), DType::BF16, 2, CPU)?);
    let mut results = vec![
        rms_norm(&weight, &weight.get(0)?, 1e-5)?,
        causal_softmax(&x)?,
        // With several threads, these two blocks are too long to be spread in one wave.
        AttentionCase::plain([1, 48, 2], vec![Share::plain(400_000, 2)]).run(CPU)?.1,
        AttentionCase::plain([2, 4, 16], vec![Share::plain(1500, 40), Share::plain(9, 1)])
            .run(CPU)?
            .1,
    ];
    for weight in [weight.t()?.contiguous()?.t()?, weight] {
        for rows in [1, 8, 70] {
            results.push(Linear::new(weight.clone(), None).forward(&x.narrow(0, 0, rows)?)?);
        }
    }
    let quantized = QTensor::quantize(&normal((900, 1024), DType::F32, 3, CPU)?, GgmlDType::Q4_0)?;
    let quantized = QuantizedLinear::new(quantized, None)?;
    for rows in [1, 70] {
        results.push(quantized.forward(&x.narrow(0, 0, rows)?.narrow(1, 0, 1024)?)?);
    }
    let mut hasher = DefaultHasher::new();
    results.iter().try_for_each(|result| bits(result).map(|bits| bits.hash(&mut hasher)))?;
    Ok(hasher.finish())
}

#[test]
fn bits_do_not_depend_on_the_threads() {
    if answers_as_child(digest) {
        return;
    }
    let [alone, three, many] = [1, 3, 32].map(|threads| {
        ask_child("bits_do_not_depend_on_the_threads", &[&format!("CANDLE_NUM_THREADS={threads}")])
    });
    assert_eq!([three, many], [alone; 2]);
}

#[test]
fn a_panic_on_candles_pool_does_not_reach_ours() {
    let after_a_panic = || {
        let panics = || candle_core::utils::barrier_pool().execute(|_| panic!("another library"));
        assert!(std::panic::catch_unwind(panics).is_err());
        let ones = |dims| candle_core::Tensor::from_vec(vec![1f32; 1 << 20], dims, CPU);
        let y = Linear::new(ones((1024, 1024))?, None).forward(&ones((1024, 1024))?.get(0)?)?;
        Ok(y.to_vec1::<f32>()?.into_iter().sum::<f32>() as u64)
    };
    if !answers_as_child(after_a_panic) {
        let test = "a_panic_on_candles_pool_does_not_reach_ours";
        assert_eq!(ask_child(test, &["CANDLE_NUM_THREADS=2"]), 1 << 20);
    }
}

#[test]
fn the_size_follows_the_variables_and_else_the_allowed_cores() {
    let workers = || {
        let (x, threads) =
            (normal((64, 4096), DType::F32, 1, CPU)?, || std::fs::read_dir("/proc/self/task"));
        let before = threads()?.count();
        causal_softmax(&x)?;
        Ok((threads()?.count() - before) as u64)
    };
    if answers_as_child(workers) {
        return;
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let core = allowed.trim().split(['-', ',']).next().unwrap();
    for (variables, workers) in [
        (&[][..], 0),
        (&["CANDLE_NUM_THREADS=0"], 0),
        (&["RAYON_NUM_THREADS=3"], 2),
        (&["RAYON_NUM_THREADS=3", "CANDLE_NUM_THREADS=5"], 4),
    ] {
        let prefix = [variables, &["taskset", "-c", core]].concat();
        let test = "the_size_follows_the_variables_and_else_the_allowed_cores";
        assert_eq!(ask_child(test, &prefix), workers, "{variables:?}");
    }
}
