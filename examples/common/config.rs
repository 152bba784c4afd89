//! A Llama's `config.json`.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::files::{ModelFiles, read_json};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    rope_theta: Option<f32>,
    rope_scaling: Option<Value>,
    /// Where transformers 5 writes the two above.
    rope_parameters: Option<Value>,
    /// A GGUF file gives its RoPE scaling as a divisor for each frequency.
    #[serde(skip)]
    pub rope_divisors: Option<Vec<f32>>,
    #[serde(default)]
    pub eos_token_id: Value,
}

#[derive(Deserialize)]
struct Llama3Scaling {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

impl Config {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        Self::parse(read_json(&files.require("config.json")?)?).context("config.json")
    }

    pub fn parse(json: Value) -> Result<Self> {
        let implemented: [(&str, Value); 8] = [
            ("/architectures/0", "LlamaForCausalLM".into()),
            ("/model_type", "llama".into()),
            ("/hidden_act", "silu".into()),
            ("/attention_bias", false.into()),
            ("/mlp_bias", false.into()),
            ("/partial_rotary_factor", 1.0.into()),
            ("/rope_interleaved", false.into()),
            ("/quantization_config", Value::Null),
        ];
        for (pointer, expected) in implemented {
            if let Some(found) =
                json.pointer(pointer).filter(|found| !found.is_null() && !is_same(found, &expected))
            {
                let (field, kind) = (pointer.trim_matches(['/', '0']), &json["model_type"]);
                bail!("{field} {found} (model type {kind}) is not implemented: only {expected} is");
            }
        }
        let config: Self = serde_json::from_value(json)?;
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "num_attention_heads is {heads}, expected a multiple of num_key_value_heads, {kv_heads}"
        );
        config.rope_frequencies()?;
        Ok(config)
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// Radians per position, for each pair of a head's dimensions.
    pub fn rope_frequencies(&self) -> Result<Vec<f32>> {
        let rope =
            self.rope_scaling.as_ref().or(self.rope_parameters.as_ref()).unwrap_or(&Value::Null);
        let theta = rope["rope_theta"].as_f64().map(|theta| theta as f32);
        let (theta, dim) = (theta.or(self.rope_theta).unwrap_or(10_000.0), self.head_dim());
        let plain = (0..dim).step_by(2).map(|i| 1.0 / theta.powf(i as f32 / dim as f32));
        if let Some(divisors) = &self.rope_divisors {
            return Ok(plain
                .zip(divisors)
                .map(|(frequency, divisor)| frequency / divisor)
                .collect());
        }
        match rope["rope_type"].as_str().or(rope["type"].as_str()) {
            None | Some("default") => Ok(plain.collect()),
            Some("llama3") => {
                let scaling = Llama3Scaling::deserialize(rope).context("rope_scaling")?;
                Ok(plain.map(|frequency| scaling.apply(frequency)).collect())
            }
            Some(other) => {
                bail!("rope_scaling of type \"{other}\" is not implemented: only \"llama3\" is")
            }
        }
    }
}

/// JSON has 1 and 1.0 as different values.
fn is_same(a: &Value, b: &Value) -> bool {
    a == b || a.is_number() && a.as_f64() == b.as_f64()
}

impl Llama3Scaling {
    /// Slows the frequencies that turn few times within the original context, and leaves fast ones.
    fn apply(&self, frequency: f32) -> f32 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let fast = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor);
        let fast = fast.clamp(0.0, 1.0);
        fast * frequency + (1.0 - fast) * frequency / self.factor
    }
}
