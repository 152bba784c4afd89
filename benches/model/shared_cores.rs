//! Decoding on cores that the model does not have to itself. A pool takes its size once, so each figure
//! comes from a process of its own. It needs Linux's `taskset`.

use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_decode::kv_cache::Capacity;
use candle_decode::nn::Linear;
use candle_decode_fixtures::cpu_cache;
use candle_decode_models::Checkpoint;

use crate::{CASES, Case, ROUNDS, median, with_case};

/// Names the work of a child process.
const WORK: &str = "BENCH_CHILD_WORK";
const CALLERS: usize = 16;

struct Setting {
    name: &'static str,
    work: &'static str,
    /// Arguments of `env` that go before the program.
    prefix: &'static [&'static str],
    busy_processes: usize,
}

const IDLE: Setting =
    Setting { name: "Idle cores", work: "decode", prefix: &[], busy_processes: 0 };
const SETTINGS: [Setting; 7] = [
    IDLE,
    Setting { name: "Confined to one core", prefix: &["taskset", "-c", "0"], ..IDLE },
    Setting { name: "Beside three busy processes", busy_processes: 3, ..IDLE },
    Setting { name: "`CANDLE_NUM_THREADS=16`", prefix: &["CANDLE_NUM_THREADS=16"], ..IDLE },
    Setting { name: "16 callers, each with its own cache", work: "callers", ..IDLE },
    Setting { name: "`Linear` in turns with candle's sum", work: "sum", ..IDLE },
    Setting { name: "`Linear` in turns with candle's product", work: "product", ..IDLE },
];

/// Prints the table, or in a child process one rate.
pub fn run(files: &Checkpoint) -> Result<()> {
    if let Ok(work) = std::env::var(WORK) {
        let rate = match &*work {
            "decode" => decode(files, 1)?,
            "callers" => decode(files, CALLERS)?,
            "sum" => in_turns_with(|y, _| y + y)?,
            _ => in_turns_with(|y, weight| y.matmul(weight))?,
        };
        println!("{rate}");
        return Ok(());
    }
    println!("| Tokens per second | The pool | One thread | Ratio |\n|---|--:|--:|--:|");
    for setting in SETTINGS {
        let busy = (0..setting.busy_processes)
            .map(|_| Command::new("yes").stdout(Stdio::null()).spawn().map(Busy));
        let _busy = busy.collect::<Result<Vec<_>, _>>()?;
        let (mut pooled, mut alone) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            pooled.push(rate_in_child(&setting, &[])?);
            alone.push(rate_in_child(
                &setting,
                &["env", "CANDLE_NUM_THREADS=1", "RAYON_NUM_THREADS=1"],
            )?);
        }
        let (pooled, alone) = (median(pooled), median(alone));
        println!("| {} | {pooled:.1} | {alone:.1} | **{:.2}×** |", setting.name, pooled / alone);
    }
    Ok(())
}

/// A process that keeps a core busy until this is dropped.
struct Busy(Child);

impl Drop for Busy {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn rate_in_child(setting: &Setting, last_prefix: &[&str]) -> Result<f64> {
    let output = Command::new("env")
        .args([setting.prefix, last_prefix].concat())
        .arg(std::env::current_exe()?)
        .args(std::env::args().skip(1))
        .env(WORK, setting.work)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{}: {}", setting.name, output.status);
    String::from_utf8(output.stdout)?.trim().parse().context("a child's rate")
}

/// The tokens per second of all callers together.
fn decode(files: &Checkpoint, callers: usize) -> Result<f64> {
    let model = files.load(DType::BF16, &Device::Cpu, CASES[0].tokens)?;
    let case = Case { tokens: CASES[0].tokens / callers, ..CASES[0] };
    let call = || {
        let mut cache = cpu_cache(files.config(), DType::BF16, Capacity::tokens(case.tokens))?;
        with_case(&model, &mut cache, case, |decode| decode())
    };
    let start = Instant::now();
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..callers).map(|_| scope.spawn(call)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic").map(drop))
    })?;
    Ok((callers * case.tokens) as f64 / start.elapsed().as_secs_f64())
}

/// The rows per second through a `Linear` and an operator of candle's, which is large enough for one of
/// candle's pools. `stock` gets the layer's result and a narrow matrix.
fn in_turns_with(stock: fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>) -> Result<f64> {
    const ROWS: usize = 32;
    const TURNS: usize = 500;
    let normal = |dims: [usize; 2]| Tensor::randn(0f32, 1.0, &dims, &Device::Cpu);
    let (x, narrow) = (normal([ROWS, 512])?, normal([4096, 256])?);
    let layer = Linear::new(normal([4096, 512])?, None);
    let start = Instant::now();
    (0..TURNS).try_for_each(|_| stock(&layer.forward(&x)?, &narrow).map(drop))?;
    Ok((ROWS * TURNS) as f64 / start.elapsed().as_secs_f64())
}
