//! A request's sampling settings, under OpenAI's names: the flags of `generate`, and the fields of a
//! line of `batch`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use candle_decode::sampler::{Sample, Sampler, SamplingParams};
use serde::Deserialize;
use serde_json::{Value, json};

pub const DEFAULT_MAX_TOKENS: usize = 256;
const DEFAULT_TEMPERATURE: f32 = 0.6;

#[derive(clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Stop after this many new tokens [default: 256]
    #[arg(long)]
    pub max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: 0.6]
    #[arg(long)]
    temperature: Option<f32>,
    /// Draw from this many of the likeliest tokens; 0 is all
    #[arg(long)]
    top_k: Option<usize>,
    /// Draw from the fewest tokens that hold this much probability
    #[arg(long)]
    top_p: Option<f32>,
    /// Draw from the tokens that are at least this likely, relative to the best
    #[arg(long)]
    min_p: Option<f32>,
    /// The same seed and settings give the same answer [default: 0]
    #[arg(long)]
    seed: Option<u64>,
    /// Above 1, discourages the tokens of the prompt and the answer
    #[arg(long)]
    repetition_penalty: Option<f32>,
    /// Subtracted from a token's logit for each time that the answer has it
    #[arg(long)]
    frequency_penalty: Option<f32>,
    /// Subtracted from a token's logit if the answer has it
    #[arg(long)]
    presence_penalty: Option<f32>,
    /// Added to these tokens' logits, as in '{"504": -100, "6376": 2.5}'
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<BTreeMap<u32, f32>>(text))]
    logit_bias: Option<BTreeMap<u32, f32>>,
    /// Tokens that are never drawn, as in 504,6376
    #[arg(long, value_delimiter = ',')]
    banned_tokens: Option<Vec<u32>>,
    /// Add each token's log-probability to the JSON, and with a number that many alternatives
    #[arg(long, num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    logprobs: Option<Value>,
    /// The number of alternatives, which implies --logprobs
    #[arg(long)]
    top_logprobs: Option<usize>,
}

impl Settings {
    /// Tokens from `vocabulary` on are padding.
    pub fn sampler(&self, prompt: &[u32], vocabulary: usize) -> Result<Sampler> {
        let params = SamplingParams::default()
            .temperature(self.temperature.unwrap_or(DEFAULT_TEMPERATURE))
            .top_k(self.top_k.unwrap_or(0))
            .top_p(self.top_p.unwrap_or(1.0))
            .min_p(self.min_p.unwrap_or(0.0))
            .repetition_penalty(self.repetition_penalty.unwrap_or(1.0))
            .frequency_penalty(self.frequency_penalty.unwrap_or(0.0))
            .presence_penalty(self.presence_penalty.unwrap_or(0.0))
            .logit_bias(self.logit_bias.clone().unwrap_or_default())
            .banned_tokens(self.banned_tokens.clone().unwrap_or_default())
            .vocabulary(vocabulary);
        let params = self.alternatives()?.into_iter().fold(params, SamplingParams::logprobs);
        Ok(Sampler::new(params, self.seed.unwrap_or(0))?.with_prompt(prompt))
    }

    /// OpenAI's chat API has a flag and a number, and its completions API only a number.
    fn alternatives(&self) -> Result<Option<usize>> {
        if let Some(alternatives) = self.top_logprobs {
            let alone = Sampler::new(SamplingParams::default().logprobs(alternatives), 0);
            alone.context("`top_logprobs`")?;
        }
        Ok(self.top_logprobs.or(match &self.logprobs {
            None | Some(Value::Bool(false)) => None,
            Some(Value::Bool(true)) => Some(0),
            Some(other) => match usize::deserialize(other) {
                Ok(alternatives) => Some(alternatives),
                Err(_) => {
                    bail!("`logprobs` is {other}, expected true, false or a number of alternatives")
                }
            },
        }))
    }
}

/// An entry for each sample that has a log-probability.
pub fn logprobs(samples: &[Sample]) -> Vec<Value> {
    let entries = samples.iter().filter_map(|sample| {
        let top = sample.top_logprobs().iter().map(|(token, logprob)| json!({"token": token, "logprob": logprob}));
        Some(json!({"token": sample.token(), "logprob": sample.logprob()?, "top_logprobs": top.collect::<Value>()}))
    });
    entries.collect()
}
