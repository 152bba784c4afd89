//! What rounding costs in perplexity: that of a GGUF file beside llama.cpp's, and that of a cache's dtype.
//!
//! The method is llama.cpp's. The text is cut into pieces, and the second half of each is scored.

use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};
use candle_decode::kv_cache::Capacity;
use candle_decode_fixtures::cpu_cache;
use candle_decode_models::{Checkpoint, Model, ModelOptions, Prompt};

use crate::llama_cpp::LlamaCpp;

/// A text that never changes.
const TEXT: &str = include_str!("../../LICENSE-APACHE");
const PIECE: usize = 256;
/// Both sides score the same tokens, so a few pieces show a difference of a percent.
const PIECES: usize = 4;

fn text() -> String {
    TEXT.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Each piece begins with the model's BOS, if it has one.
fn pieces(model: &str) -> Result<Vec<Vec<u32>>> {
    let model = Model::open(&ModelOptions::new(model))?;
    let tokens = model.encode(&Prompt::Raw(text()))?;
    // Two different texts begin with the same token only if the tokenizer adds it.
    let has_bos = model.encode(&Prompt::Raw("0".into()))?[0] == tokens[0];
    let mut pieces = Vec::from_iter(tokens.chunks_exact(PIECE).take(PIECES).map(<[u32]>::to_vec));
    if has_bos {
        pieces.iter_mut().for_each(|piece| piece[0] = tokens[0]);
    }
    Ok(pieces)
}

/// Safetensors are loaded in f32, so that only the cache and quantized weights round.
fn perplexity(model: &str, cache_dtype: DType) -> Result<f64> {
    const SCORED: usize = PIECE / 2 - 1;
    let pieces = pieces(model)?;
    let files = Checkpoint::open(model)?;
    let model = files.load(DType::F32, &Device::Cpu, PIECE)?;
    let mut cache = cpu_cache(files.config(), cache_dtype, Capacity::tokens(PIECE))?;
    let sequence = cache.add_sequence()?;
    let mut surprise = 0.0;
    for piece in &pieces {
        let mut step = cache.begin_step(&[(sequence, PIECE)])?;
        let logits = model.forward_all(&Tensor::new(&piece[..], &Device::Cpu)?, &mut step)?;
        let logprobs =
            candle_nn::ops::log_softmax(&logits.narrow(0, PIECE / 2, SCORED)?, D::Minus1)?;
        let following = Tensor::new(&piece[PIECE - SCORED..], &Device::Cpu)?.unsqueeze(1)?;
        surprise -= f64::from(logprobs.gather(&following, 1)?.sum_all()?.to_scalar::<f32>()?);
    }
    Ok((surprise / (pieces.len() * SCORED) as f64).exp())
}

pub fn run(peer: Option<&LlamaCpp>, paths: &[String]) -> Result<()> {
    let peer = peer.context("LLAMA_CPP must name the folder of llama.cpp's programs")?;
    let text_file = tempfile::NamedTempFile::new()?;
    std::fs::write(&text_file, text())?;
    println!("| Perplexity | Ours | llama.cpp | Difference |\n|---|--:|--:|--:|");
    for path in paths {
        let ours = perplexity(path, DType::F16)?;
        let theirs = peer.perplexity(path.as_ref(), text_file.path(), PIECE, PIECES)?;
        let name = Path::new(path).file_stem().unwrap_or_default().display();
        println!("| {name} | {ours:.3} | {theirs:.3} | {:+.2}% |", 100.0 * (ours / theirs - 1.0));
    }
    Ok(())
}

pub fn by_cache_dtype(model: &str) -> Result<()> {
    println!("| Cache | Perplexity | Difference |\n|---|--:|--:|");
    let mut exact = None;
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::F8E4M3] {
        let found = perplexity(model, dtype)?;
        let difference = 100.0 * (found / *exact.get_or_insert(found) - 1.0);
        println!("| {dtype:?} | {found:.3} | {difference:+.2}% |");
    }
    Ok(())
}
