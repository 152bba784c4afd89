//! A request's settings, under OpenAI's names: the flags of `generate`, and the fields of a
//! line of `batch`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use candle_decode::sampler::{Sampler, SamplingParams};
use candle_decode::scheduler::Request;
use serde::{Deserialize, Deserializer};
use serde_json::{Number, Value};

use super::chat::Chat;

pub const DEFAULT_MAX_TOKENS: usize = 256;
const DEFAULT_TEMPERATURE: f32 = 0.6;

#[derive(clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Stop after this many new tokens [default: 256]
    #[arg(long)]
    #[serde(default, deserialize_with = "whole_number")]
    max_tokens: Option<usize>,
    /// OpenAI's newer name of `max_tokens`, which it overrides.
    #[arg(skip)]
    #[serde(default, deserialize_with = "whole_number")]
    max_completion_tokens: Option<usize>,
    /// End the answer before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[serde(default, deserialize_with = "one_or_more")]
    stop: Vec<String>,
    /// 0 always takes the likeliest token [default: 0.6]
    #[arg(long)]
    temperature: Option<f32>,
    /// Draw from this many of the likeliest tokens; 0 and -1 are all
    #[arg(long)]
    #[serde(default, deserialize_with = "whole_number")]
    top_k: Option<i128>,
    /// Draw from the fewest tokens that hold this much probability
    #[arg(long)]
    top_p: Option<f32>,
    /// Draw from the tokens that are at least this likely, relative to the best
    #[arg(long)]
    min_p: Option<f32>,
    /// The same seed and settings give the same answer; -1 takes a random one [default: 0]
    #[arg(long)]
    #[serde(default, deserialize_with = "whole_number")]
    seed: Option<i128>,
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
    #[serde(default, deserialize_with = "whole_number")]
    top_logprobs: Option<usize>,
}

impl Settings {
    /// The request, but for its `max_tokens`, which depend on the room that the prompt leaves.
    pub fn request(&self, prompt: Vec<u32>, chat: &Chat) -> Result<Request> {
        let params = SamplingParams::default()
            .temperature(self.temperature.unwrap_or(DEFAULT_TEMPERATURE))
            .top_k(self.top_k()?)
            .top_p(self.top_p.unwrap_or(1.0))
            .min_p(self.min_p.unwrap_or(0.0))
            .repetition_penalty(self.repetition_penalty.unwrap_or(1.0))
            .frequency_penalty(self.frequency_penalty.unwrap_or(0.0))
            .presence_penalty(self.presence_penalty.unwrap_or(0.0))
            .logit_bias(self.logit_bias.clone().unwrap_or_default())
            .banned_tokens(self.banned_tokens.clone().unwrap_or_default())
            .vocabulary(chat.vocabulary);
        let params = self.alternatives()?.into_iter().fold(params, SamplingParams::logprobs);
        // The scheduler checks these too, but only once the weights have been fetched.
        Sampler::new(params.clone(), 0)?;
        let request = Request::new(prompt).sampling(params).seed(self.seed()?);
        Ok(request.end_tokens(chat.end_tokens.iter().copied()))
    }

    pub fn max_tokens(&self) -> Option<usize> {
        self.max_completion_tokens.or(self.max_tokens)
    }

    fn top_k(&self) -> Result<usize> {
        match self.top_k.unwrap_or(0) {
            -1 => Ok(0),
            k => usize::try_from(k)
                .ok()
                .with_context(|| format!("`top_k` is {k}, expected -1, 0 or more")),
        }
    }

    /// OpenAI's seeds are signed, and other servers take -1 as a wish for a random one.
    fn seed(&self) -> Result<u64> {
        match self.seed.unwrap_or(0) {
            -1 => Ok(rand::random()),
            seed => u64::try_from(seed)
                .or(i64::try_from(seed).map(i64::cast_unsigned))
                .ok()
                .with_context(|| format!("`seed` is {seed}, expected a number of 64 bits")),
        }
    }

    pub fn stops(&self) -> Result<Vec<String>> {
        ensure!(!self.stop.contains(&String::new()), "`stop` has an empty string, expected text");
        Ok(self.stop.clone())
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

fn one_or_more<'de, D: Deserializer<'de>>(field: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(field)? {
        Value::Null => Ok(Vec::new()),
        Value::String(one) => Ok(vec![one]),
        more => Vec::deserialize(more).map_err(serde::de::Error::custom),
    }
}

/// JSON has only one kind of number, so many programs write a whole one as 2.0.
pub fn whole_number<'de, D: Deserializer<'de>, T: TryFrom<i128>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    let Some(number) = Option::<Number>::deserialize(field)? else { return Ok(None) };
    let without_fraction = number.as_f64().filter(|value| value.fract() == 0.0);
    let whole = number.as_i128().or(without_fraction.map(|value| value as i128));
    let in_range = whole.and_then(|whole| T::try_from(whole).ok());
    let refusal =
        || serde::de::Error::custom(format!("{number} is not a whole number in its range"));
    in_range.map(Some).ok_or_else(refusal)
}
