//! What rounding costs in perplexity: that of 8-bit activations with GGUF files, and that of a cache's dtype.

use std::path::Path;

use anyhow::{Error, Result};
use candle_core::{D, DType, Device, Tensor};
use candle_decode::kv_cache::Capacity;

use crate::common::chat::Chat;
use crate::common::config::Config;
use crate::common::decoder::Decoder;
use crate::common::files::ModelFiles;
use crate::common::gguf::dequantized::Dequantized;
use crate::common::gguf::{Gguf, GgufWeights};

/// A text that never changes.
const TEXT: &str = include_str!("../../LICENSE-APACHE");
/// Each piece of the text of this many tokens starts without context.
const PIECE: usize = 256;

fn text() -> String {
    TEXT.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn perplexity(model: &Decoder, tokens: &[u32]) -> Result<f64> {
    let mut cache = model.new_cache(Capacity::tokens(PIECE))?;
    let sequence = cache.add_sequence()?;
    let mut surprise = 0.0;
    for (piece, following) in
        tokens[..tokens.len() - 1].chunks(PIECE).zip(tokens[1..].chunks(PIECE))
    {
        let all: Vec<_> = (0..piece.len() as u32).collect();
        let logits =
            model.forward(piece, &all, &mut cache.begin_step(&[(sequence, piece.len())])?)?;
        let following = Tensor::new(following, &Device::Cpu)?.unsqueeze(1)?;
        let logprobs = candle_nn::ops::log_softmax(&logits, D::Minus1)?.gather(&following, 1)?;
        surprise -= f64::from(logprobs.sum_all()?.to_scalar::<f32>()?);
    }
    Ok((surprise / (tokens.len() - 1) as f64).exp())
}

pub fn run(paths: &[String]) -> Result<()> {
    println!("| Perplexity | Ours | Dequantized | Difference |\n|---|--:|--:|--:|");
    let device = &Device::Cpu;
    for path in paths.iter().map(Path::new) {
        let file = Gguf::open(path)?;
        let config = file.config()?;
        let tokens = file.tokenizer(config.vocab_size)?.encode(text(), true).map_err(Error::msg)?;
        let ours = Decoder::load(&config, &GgufWeights { file: &file, dtype: DType::F32, device })?;
        let exact = perplexity(&Decoder::load(&config, &Dequantized(&file))?, tokens.get_ids())?;
        let ours = perplexity(&ours, tokens.get_ids())?;
        let name = path.file_name().unwrap_or_default().display();
        println!("| {name} | {ours:.3} | {exact:.3} | {:+.2}% |", 100.0 * (ours / exact - 1.0));
    }
    Ok(())
}

/// The weights stay in f32, so that only the cache rounds.
pub fn by_cache_dtype(files: &ModelFiles, config: &Config) -> Result<()> {
    println!("| Cache | Perplexity | Difference |\n|---|--:|--:|");
    let tokens = Chat::load(files, config)?.encode(&text(), true)?;
    let mut model = Decoder::load(config, &files.weights(DType::F32, &Device::Cpu)?)?;
    let mut exact = None;
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::F8E4M3] {
        model.cache_dtype = dtype;
        let found = perplexity(&model, &tokens)?;
        let difference = 100.0 * (found / *exact.get_or_insert(found) - 1.0);
        println!("| {dtype:?} | {found:.3} | {difference:+.2}% |");
    }
    Ok(())
}
