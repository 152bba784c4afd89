//! Runs the contenders of a row under criterion, and collects their medians.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use candle_core::utils::barrier_pool;
use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_decode::InstructionSet;
use criterion::Criterion;
use rand::{Rng, SeedableRng, rngs::StdRng};

/// The contenders take turns, so that a busy spell of the machine slows them all.
const ROUNDS: usize = 5;
const SAMPLES: usize = 10;

pub struct Table {
    pub device: Device,
    set: InstructionSet,
    criterion: Criterion,
    lines: Vec<String>,
}

impl Table {
    /// `BENCH_DEVICE=cuda` or `metal` times a GPU, and `BENCH_SET=avx2` a narrower instruction set
    /// than the processor's widest.
    pub fn new() -> Result<Self> {
        let device = match std::env::var("BENCH_DEVICE").as_deref() {
            Ok("cuda") => Device::new_cuda(0)?,
            Ok("metal") => Device::new_metal(0)?,
            Ok("cpu") | Err(_) => Device::Cpu,
            Ok(other) => candle_core::bail!("BENCH_DEVICE is {other}, expected cpu, cuda or metal"),
        };
        let set = std::env::var("BENCH_SET").map_or(InstructionSet::active(), |name| {
            let mut sets = InstructionSet::available();
            let named = sets.find(|set| format!("{set:?}").eq_ignore_ascii_case(&name));
            named.expect("BENCH_SET names an instruction set that this processor has")
        });
        let criterion = Criterion::default()
            .warm_up_time(Duration::from_millis(40))
            .measurement_time(Duration::from_millis(120))
            .sample_size(SAMPLES)
            .nresamples(1001)
            .configure_from_args();
        Ok(Self { device, set, criterion, lines: Vec::new() })
    }

    /// A case that only a GPU needs, to outgrow its caches or to fill it.
    pub fn on_gpu<T>(&self, case: T) -> Option<T> {
        (!self.device.is_cpu()).then_some(case)
    }

    /// Seeded values from the unit normal distribution.
    pub fn normal(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        let (shape, mut rng) = (shape.into(), StdRng::seed_from_u64(0));
        let values =
            (0..shape.elem_count()).map(|_| rng.sample::<f32, _>(rand_distr::StandardNormal));
        Tensor::from_iter(values, &Device::Cpu)?
            .reshape(shape)?
            .to_dtype(dtype)?
            .to_device(&self.device)
    }

    /// Adds a row, unless the command line filters it out. The copy moves `bytes` between existing
    /// buffers, and is the faster of one thread and all of candle's. On a GPU it is the device's own.
    pub fn row<A, B>(
        &mut self,
        case: &str,
        bytes: usize,
        mut ours: impl FnMut() -> Result<A>,
        mut stock: impl FnMut() -> Result<B>,
    ) {
        let (from, mut to) = (vec![1u8; bytes], vec![2u8; bytes]);
        let mut samples: [Vec<f64>; 4] = Default::default();
        for round in 1..=ROUNDS {
            let name = |contender| format!("{}/{contender}/{round}", case.replace('`', ""));
            samples[0].extend(self.time(&name("ours"), &mut ours));
            samples[1].extend(self.time(&name("stock"), &mut stock));
            if !self.device.is_cpu() {
                let from = Tensor::zeros(bytes, DType::U8, &self.device).unwrap();
                samples[2].extend(self.time(&name("copy"), || from.force_contiguous()));
                continue;
            }
            samples[2].extend(self.time(&name("copy"), || {
                black_box(&mut to).copy_from_slice(&from);
                Ok(())
            }));
            let share = bytes.div_ceil(barrier_pool().n_workers() + 1);
            let shares: Vec<_> =
                to.chunks_mut(share).map(Mutex::new).zip(from.chunks(share)).collect();
            samples[3].extend(self.time(&name("threaded copy"), || {
                barrier_pool().execute(|thread| {
                    if let Some((to, from)) = shares.get(thread) {
                        to.lock().unwrap().copy_from_slice(from);
                    }
                });
                Ok(())
            }));
        }
        if let [Some(ours), Some(stock), Some(alone), shared] = samples.map(median) {
            let copy = alone.min(shared.unwrap_or(alone));
            let [a, b, c] = [ours, stock, copy].map(microseconds);
            let (speedup, over_copy) = (stock / ours, ours / copy);
            self.lines
                .push(format!("| {case} | {a} | {b} | **{speedup:.1}×** | {c} | {over_copy:.2} |"));
        }
    }

    /// criterion's samples, in seconds per call.
    fn time<R>(&mut self, name: &str, mut call: impl FnMut() -> Result<R>) -> Vec<f64> {
        let mut samples = Vec::new();
        self.set.scope(|| {
            self.criterion.bench_function(name, |bencher| {
                bencher.iter_custom(|iterations| {
                    let start = Instant::now();
                    (0..iterations).for_each(|_| drop(black_box(call().unwrap())));
                    self.device.synchronize().unwrap();
                    let elapsed = start.elapsed();
                    samples.push(elapsed.as_secs_f64() / iterations as f64);
                    elapsed
                });
            });
        });
        // The earlier ones are the warm-up.
        samples.split_off(samples.len().saturating_sub(SAMPLES))
    }

    pub fn print(&self) {
        println!(
            "\n{:?}; the host has {:?} and {} threads\n",
            self.device,
            self.set,
            barrier_pool().n_workers() + 1
        );
        println!("| Case | Ours, µs | Stock candle, µs | Speed-up | Copy, µs | Ours / copy |");
        println!("|---|--:|--:|--:|--:|--:|\n{}", self.lines.join("\n"));
    }
}

fn median(mut samples: Vec<f64>) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

fn microseconds(seconds: f64) -> String {
    let value = seconds * 1e6;
    format!("{value:.*}", if value < 10.0 { 2 } else { usize::from(value < 100.0) })
}

pub fn bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// Answers are checked before they are timed. NaN fails.
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f32) -> Result<()> {
    let values = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
    assert_eq!(found.dims(), expected.dims());
    for (found, expected) in values(found)?.into_iter().zip(values(expected)?) {
        assert!(
            (found - expected).abs() <= tolerance * (expected.abs() + 1e-3),
            "{found} for {expected}"
        );
    }
    Ok(())
}
