//! Prefill and decode rates of the example's Llama beside candle-transformers', on the same weights.

#[path = "../examples/common/mod.rs"]
#[expect(dead_code, reason = "timing needs no tokenizer")]
mod common;

use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_decode::kv_cache::Capacity;
use candle_decode::sampler::{Sampler, SamplingParams};
use candle_transformers::generation::LogitsProcessor;
use candle_transformers::models::llama as stock;

use common::config::Config;
use common::files::{DEFAULT_MODEL, ModelFiles, read_json};
use common::llama::Llama;

const PROMPT: usize = 512;
const DECODED: usize = 32;
const ROUNDS: usize = 5;

/// The greedy tokens, and the prefill and decode rates. `next` is given new tokens and their position.
fn run(
    mut next: impl FnMut(&[u32], usize) -> candle_core::Result<u32>,
) -> Result<(Vec<u32>, [f64; 2])> {
    let prompt: Vec<u32> = (0..PROMPT as u32).map(|i| 100 + i * i % 5000).collect();
    let start = Instant::now();
    let mut tokens = vec![next(&prompt, 0)?];
    let prefill = PROMPT as f64 / start.elapsed().as_secs_f64();
    let start = Instant::now();
    for step in 0..DECODED {
        tokens.push(next(&tokens[step..], PROMPT + step)?);
    }
    Ok((tokens, [prefill, DECODED as f64 / start.elapsed().as_secs_f64()]))
}

fn main() -> Result<()> {
    let (files, device) = (ModelFiles::new(DEFAULT_MODEL)?, Device::Cpu);
    let weights = files.weights(DType::F32, &device)?;
    let ours = Llama::load(&Config::load(&files)?, &weights)?;
    let config =
        read_json::<stock::LlamaConfig>(&files.require("config.json")?)?.into_config(false);
    let theirs = stock::Llama::load(weights, &config)?;

    // In turns, so that a busy spell of the machine slows both.
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut cache = ours.new_cache(Capacity::dense(1, PROMPT + DECODED))?;
        let sequence = cache.add_sequence()?;
        let mut sampler = Sampler::new(SamplingParams::default().temperature(0.0), 0)?;
        let (our_tokens, our_rates) =
            run(|tokens, _| sampler.sample(&ours.feed(&mut cache, sequence, tokens)?))?;

        let mut cache = stock::Cache::new(true, DType::F32, &config, &device)?;
        let mut sampler = LogitsProcessor::new(0, None, None);
        let (their_tokens, their_rates) = run(|tokens, position| {
            let tokens = Tensor::new(tokens, &device)?.unsqueeze(0)?;
            sampler.sample(&theirs.forward(&tokens, position, &mut cache)?.squeeze(0)?)
        })?;
        assert_eq!(our_tokens, their_tokens);
        rounds.push([our_rates, their_rates]);
    }

    println!(
        "| {DEFAULT_MODEL}, f32 | Ours, tokens/s | candle-transformers, tokens/s | Speed-up |\n|---|--:|--:|--:|"
    );
    let cases = [format!("Prefill of {PROMPT} tokens"), format!("Decode of the next {DECODED}")];
    for (phase, case) in cases.iter().enumerate() {
        let [ours, theirs] = [0, 1].map(|side| {
            let mut rates: Vec<f64> = rounds.iter().map(|round| round[side][phase]).collect();
            rates.sort_by(f64::total_cmp);
            rates[ROUNDS / 2]
        });
        println!("| {case} | {ours:.1} | {theirs:.1} | **{:.2}×** |", ours / theirs);
    }
    Ok(())
}
