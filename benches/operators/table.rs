//! Runs the contenders of a row under criterion, and collects their medians.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use candle_core::utils::barrier_pool;
use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_decode::InstructionSet;
use criterion::Criterion;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::pytorch::PyTorch;
use crate::reading::read_once;

/// The contenders take turns, so that a busy spell of the machine slows them all.
const ROUNDS: usize = 5;
const SAMPLES: usize = 10;
/// A call that takes this long is a sample by itself.
const SLOW: Duration = Duration::from_millis(50);

pub struct Table {
    pub device: Device,
    set: InstructionSet,
    criterion: Criterion,
    pytorch: Option<PyTorch>,
    /// A case runs if it holds one of these, or there are none.
    filters: Vec<String>,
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
        let set = crate::reading::chosen_instruction_set();
        let criterion = Criterion::default()
            .warm_up_time(Duration::from_millis(40))
            .measurement_time(Duration::from_millis(120))
            .sample_size(SAMPLES)
            .nresamples(1001);
        let filters = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
        Ok(Self { device, set, criterion, pytorch: PyTorch::start()?, filters, lines: Vec::new() })
    }

    pub fn wants(&self, case: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| case.contains(filter))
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
        ours: impl FnMut() -> Result<A>,
        stock: impl FnMut() -> Result<B>,
    ) {
        if !self.device.is_cpu() {
            let from = Tensor::zeros(bytes, DType::U8, &self.device).unwrap();
            return self.contest(
                case,
                ours,
                stock,
                &mut [&mut || drop(from.force_contiguous().unwrap())],
            );
        }
        let (from, mut to, mut shared_to) = (vec![1u8; bytes], vec![2u8; bytes], vec![2u8; bytes]);
        let share = bytes.div_ceil(barrier_pool().n_workers() + 1);
        let shares: Vec<_> =
            shared_to.chunks_mut(share).map(Mutex::new).zip(from.chunks(share)).collect();
        let mut alone = || black_box(&mut to).copy_from_slice(&from);
        let mut threaded = || {
            barrier_pool().execute(|thread| {
                if let Some((to, from)) = shares.get(thread) {
                    to.lock().unwrap().copy_from_slice(from);
                }
            })
        };
        self.contest(case, ours, stock, &mut [&mut alone, &mut threaded]);
    }

    /// [`Self::row`] for a case that writes next to nothing, whose limit is to read `bytes` once. On a
    /// GPU, copying half of them stands in for that.
    pub fn row_of_reads<A, B>(
        &mut self,
        case: &str,
        bytes: usize,
        ours: impl FnMut() -> Result<A>,
        stock: impl FnMut() -> Result<B>,
    ) {
        if !self.device.is_cpu() {
            return self.row(case, bytes / 2, ours, stock);
        }
        let words = vec![1; bytes / 8];
        self.contest(case, ours, stock, &mut [&mut || read_once(&words)]);
    }

    /// The fastest of `limits` counts.
    fn contest<A, B>(
        &mut self,
        case: &str,
        mut ours: impl FnMut() -> Result<A>,
        mut stock: impl FnMut() -> Result<B>,
        limits: &mut [&mut dyn FnMut()],
    ) {
        if !self.wants(case) {
            return;
        }
        let mut samples = vec![Vec::new(); 3 + limits.len()];
        for round in 1..=ROUNDS {
            let name = |contender: &str| format!("{}/{contender}/{round}", case.replace('`', ""));
            samples[0].extend(self.time(&name("ours"), &mut ours));
            samples[1].extend(self.time(&name("stock"), &mut stock));
            samples[2].extend(self.pytorch.iter_mut().flat_map(|pytorch| pytorch.time(case)));
            for (index, limit) in limits.iter_mut().enumerate() {
                samples[3 + index].extend(self.time(&name(&format!("limit {index}")), || {
                    limit();
                    Ok(())
                }));
            }
        }
        let medians: Vec<_> = samples.into_iter().map(median).collect();
        let limit =
            medians[3..].iter().flatten().fold(f64::INFINITY, |least, &time| least.min(time));
        if let [Some(ours), Some(stock), pytorch, ..] = medians[..] {
            let over_pytorch = pytorch.map_or(String::new(), |time| format!("{:.1}×", time / ours));
            let (time, over_stock, over_limit) = (microseconds(ours), stock / ours, ours / limit);
            let decimals = if over_stock < 2.0 { 2 } else { 1 };
            self.lines.push(format!(
                "| {case} | {time} | **{over_stock:.decimals$}×** | {over_pytorch} | {over_limit:.2} |"
            ));
        }
    }

    /// criterion's samples, in seconds per call.
    fn time<R>(&mut self, name: &str, mut call: impl FnMut() -> Result<R>) -> Vec<f64> {
        let mut samples = Vec::new();
        self.set.scope(|| {
            let start = Instant::now();
            drop(black_box(call().unwrap()));
            if self.device.is_cpu() && start.elapsed() > SLOW {
                return samples.push(start.elapsed().as_secs_f64());
            }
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
        println!("| Case | Ours, µs | Over stock candle | Over PyTorch | Ours / copy or read |");
        println!("|---|--:|--:|--:|--:|\n{}", self.lines.join("\n"));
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
