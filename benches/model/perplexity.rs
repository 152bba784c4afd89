//! What rounding costs in perplexity: that of 8-bit activations with GGUF files, and that of a cache's dtype.

use std::path::Path;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use candle_decode::kv_cache::Capacity;
use candle_decode_fixtures::cpu_cache;
use candle_decode_fixtures::gguf::Contents;
use candle_decode_models::{Checkpoint, Model, ModelOptions, Prompt};

/// A text that never changes.
const TEXT: &str = include_str!("../../LICENSE-APACHE");
/// Each piece of the text of this many tokens starts without context.
const PIECE: usize = 256;

fn tokens(model: &str) -> Result<Vec<u32>> {
    let text = TEXT.split_whitespace().collect::<Vec<_>>().join(" ");
    Model::open(&ModelOptions::new(model))?.encode(&Prompt::Raw(text))
}

/// Safetensors are loaded in f32, so that only the cache and quantized weights round.
fn perplexity(model: &str, cache_dtype: DType, tokens: &[u32]) -> Result<f64> {
    let files = Checkpoint::open(model)?;
    let model = files.load(DType::F32, &Device::Cpu, PIECE)?;
    let mut cache = cpu_cache(files.config(), cache_dtype, Capacity::tokens(PIECE))?;
    let sequence = cache.add_sequence()?;
    let mut surprise = 0.0;
    for (piece, following) in
        tokens[..tokens.len() - 1].chunks(PIECE).zip(tokens[1..].chunks(PIECE))
    {
        let mut step = cache.begin_step(&[(sequence, piece.len())])?;
        let logits = model.forward_all(&Tensor::new(piece, &Device::Cpu)?, &mut step)?;
        let following = Tensor::new(following, &Device::Cpu)?.unsqueeze(1)?;
        let logprobs = candle_nn::ops::log_softmax(&logits, D::Minus1)?.gather(&following, 1)?;
        surprise -= f64::from(logprobs.sum_all()?.to_scalar::<f32>()?);
    }
    Ok((surprise / (tokens.len() - 1) as f64).exp())
}

pub fn run(paths: &[String]) -> Result<()> {
    println!("| Perplexity | Ours | Dequantized | Difference |\n|---|--:|--:|--:|");
    for path in paths {
        let tokens = tokens(path)?;
        let dequantized = tempfile::NamedTempFile::new()?;
        Contents::read(&[path])?.dequantized()?.write(dequantized.path())?;
        let exact = perplexity(&dequantized.path().to_string_lossy(), DType::F32, &tokens)?;
        let ours = perplexity(path, DType::F32, &tokens)?;
        let name = Path::new(path).file_name().unwrap_or_default().display();
        println!("| {name} | {ours:.3} | {exact:.3} | {:+.2}% |", 100.0 * (ours / exact - 1.0));
    }
    Ok(())
}

pub fn by_cache_dtype(model: &str) -> Result<()> {
    println!("| Cache | Perplexity | Difference |\n|---|--:|--:|");
    let tokens = tokens(model)?;
    let mut exact = None;
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::F8E4M3] {
        let found = perplexity(model, dtype, &tokens)?;
        let difference = 100.0 * (found / *exact.get_or_insert(found) - 1.0);
        println!("| {dtype:?} | {found:.3} | {difference:+.2}% |");
    }
    Ok(())
}
