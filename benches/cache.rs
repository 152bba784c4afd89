//! What windows, FP8 and prefixes gain and cost, on the CPU. It prints the tables of the cache in
//! `docs/performance.md`, and needs 10 GB of memory. An argument picks the tables whose names hold it.

use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::InstructionSet;
use candle_decode::kv_cache::{
    CacheConfig, Capacity, KvCache, LayerShape, PrefixCache, SequenceId,
};
use candle_decode::nn::Attention;

const CPU: &Device = &Device::Cpu;
const FP8: DType = DType::F8E4M3;
const CHUNK: usize = 2048;
const ROUNDS: usize = 15;

/// A model's attention: its heads, and the window of each layer.
struct Shape {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    windows: Vec<Option<usize>>,
}

impl Shape {
    fn gemma_3_4b() -> Self {
        let windows = (1..=34).map(|layer| (layer % 6 != 0).then_some(1024)).collect();
        Self { heads: 8, kv_heads: 4, head_dim: 256, windows }
    }

    fn one_layer(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self { heads, kv_heads, head_dim, windows: vec![None] }
    }

    fn config(&self, dtype: DType, capacity: Capacity) -> CacheConfig {
        let shape = LayerShape::new(self.kv_heads, self.head_dim);
        let layers =
            self.windows.iter().map(|window| window.map_or(shape, |tokens| shape.window(tokens)));
        CacheConfig::new(layers, dtype, capacity)
    }

    /// Multiples of 1/8 below 2, which FP8 holds exactly.
    fn rows(&self, tokens: usize, heads: usize) -> Result<Tensor> {
        let indices = 0..(tokens * heads * self.head_dim) as u32;
        let values = indices.map(|at| (at.wrapping_mul(2_654_435_761) >> 27) as f32 / 8.0 - 2.0);
        Tensor::from_iter(values, CPU)?.reshape((tokens, heads, self.head_dim))
    }

    /// Adds sequences of `length` tokens in chunks, until there are `count` or the cache is full.
    fn fill(&self, cache: &mut KvCache, count: usize, length: usize) -> Result<Vec<SequenceId>> {
        let (rows, mut ids) = (self.rows(CHUNK, self.kv_heads)?, Vec::new());
        while ids.len() < count {
            let id = cache.add_sequence()?;
            for start in (0..length).step_by(CHUNK) {
                let new = CHUNK.min(length - start);
                if !cache.fits(&[(id, new)])? {
                    return cache.remove(id).map(|()| ids);
                }
                self.append(cache, id, &rows.narrow(0, 0, new)?)?;
            }
            ids.push(id);
        }
        Ok(ids)
    }

    fn append(&self, cache: &mut KvCache, id: SequenceId, rows: &Tensor) -> Result<()> {
        let mut step = cache.begin_step(&[(id, rows.dim(0)?)])?;
        (0..self.windows.len()).try_for_each(|layer| step.append(layer, rows, rows))?;
        step.commit()
    }
}

fn timed<R>(work: impl FnOnce() -> R) -> (R, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The memory is just what two sequences take without windows, so that rounding favours that case.
fn sequences_held() -> Result<()> {
    const LENGTH: usize = 32_768;
    let windowed = Shape::gemma_3_4b();
    let plain = Shape { windows: vec![None; 34], ..Shape::gemma_3_4b() };
    let bytes = plain.config(DType::BF16, Capacity::tokens(2 * LENGTH)).bytes()?;
    println!(
        "| Gemma 3 4B in {:.1} GB | Sequences of 32,768 | MB for each |\n|---|--:|--:|",
        bytes as f64 / 1e9
    );
    for (name, shape, dtype) in [
        ("bf16 without windows", &plain, DType::BF16),
        ("bf16", &windowed, DType::BF16),
        ("FP8", &windowed, FP8),
    ] {
        let mut cache = KvCache::new(&shape.config(dtype, Capacity::bytes(bytes)), CPU)?;
        let held = shape.fill(&mut cache, usize::MAX, LENGTH)?.len();
        let used = cache.used_tokens() as f64 / (cache.used_tokens() + cache.free_tokens()) as f64;
        println!("| {name} | {held} | {:.0} |", used * bytes as f64 / held as f64 / 1e6);
    }
    Ok(())
}

fn step_costs() -> Result<()> {
    let shape = Shape::gemma_3_4b();
    println!(
        "| Decode step of Gemma 3 4B | Begin and commit, µs | Attention, µs | Share |\n|---|--:|--:|--:|"
    );
    for (count, length) in [(1, 32_768), (16, 2048), (16, 128)] {
        let capacity = Capacity::tokens(count * (length + 64));
        let mut cache = KvCache::new(&shape.config(DType::BF16, capacity), CPU)?;
        let scheduled =
            Vec::from_iter(shape.fill(&mut cache, count, length)?.into_iter().map(|id| (id, 1)));
        let (q, k) = (shape.rows(count, shape.heads)?, shape.rows(count, shape.kv_heads)?);
        // The sums are over two pages of steps, so they include those that take and free pages.
        let (mut own, mut attention) = (0.0, 0.0);
        for _ in 0..64 {
            let (step, begin) = timed(|| cache.begin_step(&scheduled));
            let mut step = step?;
            for (layer, &window) in shape.windows.iter().enumerate() {
                step.append(layer, &k, &k)?;
                let (result, time) =
                    timed(|| Attention::new(layer).sliding_window(window).attend(&q, &step));
                attention += result.map(|_| time)?;
            }
            let (result, commit) = timed(|| step.commit());
            own += result.map(|()| begin + commit)?;
        }
        let [own, attention] = [own, attention].map(|seconds| seconds * 1e6 / 64.0);
        println!(
            "| {count} of {length} tokens | {own:.1} | {attention:.0} | {:.2}% |",
            100.0 * own / attention
        );
    }
    Ok(())
}

/// Times attention over both dtypes in turns, and checks that they agree.
fn fp8_row(name: &str, shape: &Shape, [count, past, new]: [usize; 3]) -> Result<()> {
    let capacity = Capacity::tokens(count * (past + new));
    let (q, k) = (shape.rows(count * new, shape.heads)?, shape.rows(count * new, shape.kv_heads)?);
    let [bf16, fp8] =
        [DType::BF16, FP8].map(|dtype| KvCache::new(&shape.config(dtype, capacity), CPU));
    let (mut caches, mut steps) = ([bf16?, fp8?], Vec::new());
    for cache in &mut caches {
        let scheduled =
            Vec::from_iter(shape.fill(cache, count, past)?.into_iter().map(|id| (id, new)));
        let mut step = cache.begin_step(&scheduled)?;
        step.append(0, &k, &k)?;
        steps.push(step);
    }
    for set in InstructionSet::available().filter(|&set| set != InstructionSet::Scalar) {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            let mut results = Vec::new();
            for (step, times) in steps.iter().zip(&mut times) {
                let (result, time) = timed(|| set.scope(|| Attention::new(0).attend(&q, step)));
                results.push(result.expect("an available set")?);
                times.push(time * 1e3);
            }
            let error = (&results[0] - &results[1])?.abs()?.mean_all()?.to_scalar::<f32>()?;
            assert!(error < 1e-5, "the results differ by {error}");
        }
        let [bf16, fp8] = times.map(median);
        println!("| {name}, {set:?} | {bf16:.1} | {fp8:.1} | {:.2}× |", bf16 / fp8);
    }
    Ok(())
}

fn fp8_attention() -> Result<()> {
    println!("| Attention | bf16, ms | FP8, ms | Speed of FP8 |\n|---|--:|--:|--:|");
    let llama = Shape::one_layer(32, 8, 128);
    fp8_row("Decode of 64 at 4,096, 32/8 heads of 128", &llama, [64, 4095, 1])?;
    fp8_row("The same, 8/4 heads of 256", &Shape::one_layer(8, 4, 256), [64, 4095, 1])?;
    fp8_row("The same, 64/8 heads of 128", &Shape::one_layer(64, 8, 128), [64, 4095, 1])?;
    fp8_row("Prefill of 2,048, 32/8 heads of 128", &llama, [1, 0, 2048])
}

fn prefix_lookups() -> Result<()> {
    const LENGTH: usize = 8000;
    let shape = Shape::one_layer(1, 1, 1);
    let prompt =
        |index: usize| Vec::from_iter((index * LENGTH) as u32..=((index + 1) * LENGTH) as u32);
    println!("| Lookup, µs | A hit of 800 tokens | A hit of 8,000 | A miss |\n|---|--:|--:|--:|");
    for pages in [10_000, 100_000] {
        let mut cache = KvCache::new(&shape.config(DType::F32, Capacity::tokens(32 * pages)), CPU)?;
        let (mut prefixes, prompts) = (PrefixCache::new(), 32 * pages / LENGTH);
        for tokens in (0..prompts).map(prompt) {
            let id = prefixes.add_sequence(&mut cache, "", &tokens)?;
            shape.append(&mut cache, id, &shape.rows(LENGTH, 1)?)?;
            prefixes.learn(&mut cache, id, &tokens)?;
            prefixes.remove(&mut cache, id)?;
        }
        print!("| {pages} pages |");
        for (tokens, cached) in [(0..801, 800), (0..LENGTH + 1, LENGTH), (1..LENGTH + 1, 0)] {
            let mut times = Vec::new();
            for known in (0..prompts).map(prompt) {
                let (id, time) =
                    timed(|| prefixes.add_sequence(&mut cache, "", &known[tokens.clone()]));
                let id = id?;
                assert_eq!(cache.length(id)?, cached);
                prefixes.remove(&mut cache, id)?;
                times.push(time * 1e6);
            }
            print!(" {:.1} |", median(times));
        }
        println!();
    }
    Ok(())
}

fn main() -> Result<()> {
    let filter =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    for (name, table) in [
        ("sequences", sequences_held as fn() -> Result<()>),
        ("steps", step_costs),
        ("fp8", fp8_attention),
        ("prefixes", prefix_lookups),
    ] {
        if name.contains(&filter) {
            table()?;
            println!();
        }
    }
    Ok(())
}
