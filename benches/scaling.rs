//! Each operator at its usual size and at ten times that: how its time and its memory grow.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_decode::kv_cache::{self, CacheConfig, Capacity, Draft, KvCache, LayerShape};
use candle_decode::sampler::{Proposal, Sampler, SamplingParams};
use candle_decode::{DraftTree, Rope, nn};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The best time of `call`, and the most bytes that it holds at once, its result included.
fn measure<R>(mut call: impl FnMut() -> Result<R>) -> Result<[f64; 2]> {
    let (begun, mut best) = (Instant::now(), [f64::INFINITY; 2]);
    while begun.elapsed() < Duration::from_millis(400) {
        let (before, start) = (LIVE.load(Relaxed), Instant::now());
        PEAK.store(before, Relaxed);
        call()?;
        best = [best[0].min(start.elapsed().as_secs_f64()), (PEAK.load(Relaxed) - before) as f64];
    }
    Ok(best)
}

/// `prepare_and_measure` is given the factor on the size.
fn row(
    case: &str,
    work: usize,
    prepare_and_measure: impl Fn(usize) -> Result<[f64; 2]>,
) -> Result<()> {
    let ([usual_time, usual_bytes], [time, bytes]) =
        (prepare_and_measure(1)?, prepare_and_measure(10)?);
    let (slower, larger) = (time / usual_time, bytes / usual_bytes);
    println!("| {case} | {work}× | {slower:.1}× | {larger:.1}× | {:.0} |", bytes / 1e3);
    Ok(())
}

fn values(dims: &[usize]) -> Result<Tensor> {
    let count = dims.iter().product();
    let values =
        (0..count).map(|at| ((at as u32).wrapping_mul(2_654_435_761) >> 8) as f32 / 4e6 - 2.0);
    Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)?.to_dtype(DType::BF16)
}

/// Four query heads over one key head, for the last `new` of `length` tokens.
fn attention(length: usize, new: usize) -> Result<[f64; 2]> {
    let config = CacheConfig::new([LayerShape::new(1, 128)], DType::BF16, Capacity::tokens(length));
    let mut cache = KvCache::new(&config, &Device::Cpu)?;
    let (id, past, q) =
        (cache.add_sequence()?, values(&[length - new, 1, 128])?, values(&[new, 4, 128])?);
    let mut step = cache.begin_step(&[(id, length - new)])?;
    step.append(0, &past, &past)?;
    step.commit()?;
    let k = q.narrow(1, 0, 1)?;
    measure(|| nn::Attention::new(0).forward(&q, &k, &k, &mut cache.begin_step(&[(id, new)])?))
}

fn main() -> Result<()> {
    println!(
        "| Usual size, and what grows tenfold | Work | Time | Memory | Memory then, kB |\n|---|--:|--:|--:|--:|"
    );
    let weight = values(&[4096])?;
    let rows = |call: &dyn Fn(&Tensor) -> Result<Tensor>, factor: usize| {
        let x = values(&[256 * factor, 4096])?;
        measure(|| call(&x))
    };
    row("`rms_norm`: 256 rows", 10, |n| rows(&|x| candle_decode::rms_norm(x, &weight, 1e-5), n))?;
    row("`add_rms_norm`: 256 rows", 10, |n| {
        rows(&|x| Ok(candle_decode::add_rms_norm(x, x, &weight, 1e-5)?.0), n)
    })?;
    row("`silu_mul`: 256 rows", 10, |n| rows(&|x| candle_decode::silu_mul(x, x), n))?;
    row("`gelu_mul`: 256 rows", 10, |n| rows(&|x| candle_decode::gelu_mul(x, x), n))?;
    row("`causal_softmax`: 4096 columns", 10, |n| {
        let x = values(&[256, 1, 4096 * n])?;
        measure(|| candle_decode::causal_softmax(&x))
    })?;
    row("`Rope`: 256 tokens", 10, |n| {
        let (x, table) = (values(&[256 * n, 32, 128])?, values(&[256 * n, 64])?);
        let (rope, positions) = (Rope::halves(&table, &table)?, Vec::from_iter(0..256 * n as u32));
        measure(|| rope.apply(&x, &positions))
    })?;
    let linear = |rows: usize, inputs: usize| {
        let (layer, x) =
            (nn::Linear::new(values(&[4096, inputs])?, None), values(&[rows, inputs])?);
        measure(|| layer.forward(&x))
    };
    row("`Linear`: 128 rows", 10, |n| linear(128 * n, 1024))?;
    row("`Linear`, 16 rows: 4096 inputs", 10, |n| linear(16, 4096 * n))?;
    row("`Attention`, decode: a context of 8192", 10, |n| attention(8192 * n, 1))?;
    row("`Attention`, prefill: 2048 tokens", 100, |n| attention(2048 * n, 2048 * n))?;
    row("`scatter`: 256 tokens", 10, |n| {
        let (new, past) =
            (values(&[16, 8, 256 * n, 128])?, Tensor::zeros(16, DType::U32, &Device::Cpu)?);
        let caches = [new.zeros_like()?, new.zeros_like()?];
        measure(|| kv_cache::scatter(&caches[0], &caches[1], &new, &new, &past))
    })?;
    row("`keep_accepted`: 64 drafts", 10, |n| {
        let (layers, accepted) =
            ([values(&[64, 2, 8, 64 * n, 128])?], Vec::from_iter((0..64 * n).rev()));
        let drafts = [Draft { length: 64 * n, drafted: 64 * n, accepted: &accepted }; 64];
        measure(|| kv_cache::keep_accepted(&layers, &drafts))
    })?;
    let params = SamplingParams::default().top_p(0.9).repetition_penalty(1.1).logprobs(5);
    row("`Sampler`: a vocabulary of 128,256", 10, |n| {
        let (sampler, logits) =
            (Sampler::new(params.clone(), 0)?.with_prompt(&[1, 2]), values(&[128_256 * n])?);
        measure(|| sampler.clone().sample(&logits))
    })?;
    row("`Sampler::verify`: 64 drafts, all accepted", 10, |n| {
        let sampler = Sampler::new(params.clone().logit_bias([(0, 100.0)]), 0)?;
        let (tree, tokens, logits) =
            (DraftTree::chain(64 * n), vec![0; 64 * n], values(&[64 * n + 1, 32_000])?);
        measure(|| sampler.clone().verify(Proposal::new(&tree, &tokens), &logits))
    })
}
