//! How llama.cpp's converter writes a Llama: its settings, and its names for the tensors.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use candle_core::Device;
use serde_json::json;

use super::super::config::Config;
use super::Gguf;

/// Llama 3's RoPE scaling, as the divisor of each frequency.
pub const ROPE_FACTORS: &str = "rope_freqs.weight";
pub const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";

/// transformers' names, and llama.cpp's.
const NAMES: [(&str, &str); 13] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers.", "blk."),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// The name in a GGUF file of the weight that transformers calls `name`.
pub fn tensor_name(name: &str) -> String {
    let renamed = NAMES.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to));
    format!("{renamed}.weight")
}

/// transformers' name and the shape of each weight.
pub fn shapes(config: &Config) -> impl Iterator<Item = (String, Vec<usize>)> {
    let hidden = config.hidden_size;
    let inner = config.intermediate_size;
    let queries = config.num_attention_heads.saturating_mul(config.head_dim());
    let keys = config.kv_heads().saturating_mul(config.head_dim());
    let mut once = vec![
        ("model.embed_tokens".to_owned(), vec![config.vocab_size, hidden]),
        ("model.norm".to_owned(), vec![hidden]),
    ];
    if !config.tie_word_embeddings {
        once.push(("lm_head".to_owned(), vec![config.vocab_size, hidden]));
    }
    let layers = (0..config.num_hidden_layers).flat_map(move |index| {
        let layer = [
            ("input_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![queries, hidden]),
            ("self_attn.k_proj", vec![keys, hidden]),
            ("self_attn.v_proj", vec![keys, hidden]),
            ("self_attn.o_proj", vec![hidden, queries]),
            ("post_attention_layernorm", vec![hidden]),
            ("mlp.gate_proj", vec![inner, hidden]),
            ("mlp.up_proj", vec![inner, hidden]),
            ("mlp.down_proj", vec![hidden, inner]),
        ];
        layer.map(|(name, dims)| (format!("model.layers.{index}.{name}"), dims))
    });
    once.into_iter().chain(layers)
}

impl Gguf {
    /// The model's settings, which agree with its tensors.
    pub fn config(&self) -> Result<Config> {
        let metadata = &self.metadata;
        let architecture: &str = metadata.get("general.architecture")?;
        ensure!(
            architecture == "llama",
            "architecture {architecture:?} is not implemented: only \"llama\" is"
        );
        let experts = metadata.find::<usize>("llama.expert_count")?.unwrap_or(0);
        ensure!(experts == 0, "llama.expert_count is {experts}: experts are not implemented");

        let number = |key: &str| metadata.get::<usize>(&format!("llama.{key}"));
        let optional = |key: &str| metadata.find::<usize>(&format!("llama.{key}"));
        let hidden = number("embedding_length")?;
        let heads = number("attention.head_count")?;
        let head_dim = optional("attention.key_length")?.unwrap_or(hidden / heads.max(1));
        for key in ["attention.value_length", "rope.dimension_count"] {
            let found = optional(key)?.unwrap_or(head_dim);
            ensure!(found == head_dim, "llama.{key} is {found}, expected the heads' {head_dim}");
        }
        // Parsing allocates for each dimension of a head, so the tensors must vouch for those first.
        self.check_shape("blk.0.attn_q.weight", &[heads.saturating_mul(head_dim), hidden])?;
        let vocabulary = self.tensor(EMBEDDING)?.dims[0];
        let mut config = Config::parse(json!({
            "vocab_size": optional("vocab_size")?.unwrap_or(vocabulary),
            "hidden_size": hidden,
            "intermediate_size": number("feed_forward_length")?,
            "num_hidden_layers": number("block_count")?,
            "num_attention_heads": heads,
            "num_key_value_heads": optional("attention.head_count_kv")?,
            "head_dim": head_dim,
            "max_position_embeddings": number("context_length")?,
            "rms_norm_eps": self.positive("llama.attention.layer_norm_rms_epsilon", None)?,
            "rope_theta": self.positive("llama.rope.freq_base", Some(10_000.0))?,
            "tie_word_embeddings": !self.tensors.contains_key(HEAD),
        }))?;
        self.check_tensors(&config)?;
        config.rope_divisors = Some(self.rope_divisors(head_dim / 2)?);
        Ok(config)
    }

    fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        let value = match default {
            Some(default) => self.metadata.find(key)?.unwrap_or(default),
            None => self.metadata.get(key)?,
        };
        ensure!(value.is_finite() && value > 0.0, "{key} is {value}, expected a positive number");
        Ok(value)
    }

    fn check_shape(&self, name: &str, expected: &[usize]) -> Result<()> {
        let found = &self.tensor(name)?.dims;
        ensure!(
            found == expected,
            "tensor {name} has shape {found:?}, but the file's settings give {expected:?}"
        );
        Ok(())
    }

    /// A tensor that the model would not use, such as a bias, would have changed its answers.
    fn check_tensors(&self, config: &Config) -> Result<()> {
        let mut unused: BTreeSet<_> = self.tensors.keys().map(String::as_str).collect();
        unused.remove(ROPE_FACTORS);
        for (name, dims) in shapes(config) {
            let name = tensor_name(&name);
            self.check_shape(&name, &dims)?;
            unused.remove(name.as_str());
        }
        if let Some(name) = unused.first() {
            let layers = config.num_hidden_layers;
            bail!("tensor {name} has no place in a Llama of {layers} layers without biases");
        }
        Ok(())
    }

    fn rope_divisors(&self, pairs: usize) -> Result<Vec<f32>> {
        let factor = self.positive("llama.rope.scale_linear", Some(1.0))?;
        let factor = match self.metadata.find("llama.rope.scaling.type")? {
            Some("none") => 1.0,
            None | Some("linear") => self.positive("llama.rope.scaling.factor", Some(factor))?,
            Some(other) => {
                bail!(
                    "RoPE scaling of type {other:?} is not implemented: only linear and Llama 3's are"
                )
            }
        };
        if !self.tensors.contains_key(ROPE_FACTORS) {
            return Ok(vec![factor; pairs]);
        }
        self.check_shape(ROPE_FACTORS, &[pairs])?;
        let divisors = self.quantized(ROPE_FACTORS, &Device::Cpu)?.dequantize(&Device::Cpu)?;
        Ok(divisors.to_vec1::<f32>()?.into_iter().map(|divisor| divisor * factor).collect())
    }
}
