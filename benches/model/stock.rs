//! candle-transformers' Llama as a peer, in f32, where it is fastest.

use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_decode::kv_cache::Capacity;
use candle_transformers::generation::LogitsProcessor;
use candle_transformers::models::llama as stock;

use crate::common::config::Config;
use crate::common::files::{ModelFiles, read_json};
use crate::common::llama::Llama;
use crate::scheduler::{Request, Scheduler};
use crate::{Case, ROUNDS, greedy, median, prompt};

pub struct Stock {
    model: stock::Llama,
    config: stock::Config,
}

impl Stock {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let config =
            read_json::<stock::LlamaConfig>(&files.require("config.json")?)?.into_config(false);
        Ok(Self {
            model: stock::Llama::load(files.weights(DType::F32, &Device::Cpu)?, &config)?,
            config,
        })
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
}

/// The `batch` example's scheduler, beside serving the same requests one by one.
pub fn compare_serving(files: &ModelFiles) -> Result<()> {
    let ours = Llama::load(&Config::load(files)?, &files.weights(DType::F32, &Device::Cpu)?)?;
    let theirs = Stock::load(files)?;
    // Prompts of 8 to 98 tokens, and answers of 16 to 61.
    let requests: Vec<_> =
        (0..16).map(|index| (prompt(8 + 6 * index, index), 16 + 3 * (index * 7 % 16))).collect();

    let together = || -> Result<Vec<Vec<u32>>> {
        let mut scheduler = Scheduler::new(
            ours.runner(),
            ours.step_tokens(),
            ours.new_cache(Capacity::tokens(4096))?,
            &[],
        );
        for (index, (prompt, max_tokens)) in requests.iter().enumerate() {
            scheduler.submit(Request::new(index, prompt.clone(), *max_tokens, greedy()?));
        }
        let mut answers = vec![Vec::new(); requests.len()];
        while !scheduler.is_idle() {
            for (request, _) in scheduler.step()? {
                answers[request.tag] = request.answer.iter().map(|sample| sample.token()).collect();
            }
        }
        Ok(answers)
    };
    let alone = |(prompt, max_tokens): &(Vec<u32>, usize)| -> Result<Vec<u32>> {
        let mut cache = theirs.new_cache()?;
        let (mut sampler, mut tokens, mut fed) =
            (LogitsProcessor::new(0, None, None), prompt.clone(), 0);
        for _ in 0..*max_tokens {
            let new = Tensor::new(&tokens[fed..], &Device::Cpu)?.unsqueeze(0)?;
            let logits = theirs.model.forward(
                &new,
                std::mem::replace(&mut fed, tokens.len()),
                &mut cache,
            )?;
            tokens.push(sampler.sample(&logits.squeeze(0)?)?);
        }
        Ok(tokens.split_off(prompt.len()))
    };

    let new_tokens = requests.iter().map(|request| request.1).sum::<usize>() as f64;
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let answers = together()?;
        rates[0].push(new_tokens / start.elapsed().as_secs_f64());
        let start = Instant::now();
        assert_eq!(requests.iter().map(alone).collect::<Result<Vec<_>>>()?, answers);
        rates[1].push(new_tokens / start.elapsed().as_secs_f64());
    }
    let [ours, theirs] = rates.map(median);
    println!(
        "| New tokens per second, f32 | Ours | candle-transformers | Speed-up |\n|---|--:|--:|--:|"
    );
    println!(
        "| 16 requests of mixed lengths | {ours:.1} | {theirs:.1} | **{:.2}×** |\n",
        ours / theirs
    );
    Ok(())
}
