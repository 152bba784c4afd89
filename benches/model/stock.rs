//! candle-transformers' Llama as a peer, in f32, where it is fastest.

use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_decode_fixtures::read_json;
use candle_decode_models::Checkpoint;
use candle_transformers::generation::LogitsProcessor;
use candle_transformers::models::llama as stock;

use crate::{Case, prompt, weights_in_f32};

pub struct Stock {
    model: stock::Llama,
    config: stock::Config,
}

impl Stock {
    pub fn load(files: &Checkpoint) -> Result<Self> {
        let config = read_json(&files.file("config.json")?)?;
        let config = serde_json::from_value::<stock::LlamaConfig>(config)?.into_config(false);
        Ok(Self { model: stock::Llama::load(weights_in_f32(files)?, &config)?, config })
    }

    fn new_cache(&self) -> Result<stock::Cache> {
        Ok(stock::Cache::new(true, DType::F32, &self.config, &Device::Cpu)?)
    }

    /// Tokens per second, without sampling.
    pub fn rate(&self, case: Case) -> Result<f64> {
        let mut cache = self.new_cache()?;
        let mut feed = |tokens, past| {
            let tokens = Tensor::new(prompt(tokens, 0), &Device::Cpu)?
                .unsqueeze(0)?
                .repeat((case.sequences, 1))?;
            self.model.forward(&tokens, past, &mut cache)
        };
        if case.context > 0 {
            feed(case.context, 0)?;
        }
        let (start, at_once) = (Instant::now(), if case.prefill { case.tokens } else { 1 });
        (0..case.tokens)
            .step_by(at_once)
            .try_for_each(|fed| feed(at_once, case.context + fed).map(drop))?;
        Ok((case.sequences * case.tokens) as f64 / start.elapsed().as_secs_f64())
    }

    /// The greedy answer to one prompt, without the `banned` tokens.
    pub fn answer(&self, prompt: &[u32], max_tokens: usize, banned: &[u32]) -> Result<Vec<u32>> {
        let mut cache = self.new_cache()?;
        let mut sampler = LogitsProcessor::new(0, None, None);
        let mut bias = vec![0f32; self.config.vocab_size];
        banned.iter().for_each(|&token| bias[token as usize] = f32::NEG_INFINITY);
        let bias = Tensor::new(bias, &Device::Cpu)?;
        let mut tokens = prompt.to_vec();
        let mut fed = 0;
        for _ in 0..max_tokens {
            let new = Tensor::new(&tokens[fed..], &Device::Cpu)?.unsqueeze(0)?;
            let logits = self.model.forward(&new, fed, &mut cache)?;
            fed = tokens.len();
            tokens.push(sampler.sample(&(logits.squeeze(0)? + &bias)?)?);
        }
        Ok(tokens.split_off(prompt.len()))
    }
}
