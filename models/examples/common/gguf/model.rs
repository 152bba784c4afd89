//! How llama.cpp's converter writes a model's settings, and its names for the tensors.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use candle_core::Device;
use serde_json::{Value, json};

use super::super::config::Config;
use super::super::config::family::{Family, Windows};
use super::super::console::warn;
use super::{FromValue, Gguf};

/// Llama 3's RoPE scaling, as the divisor of each frequency.
const ROPE_FACTORS: &str = "rope_freqs.weight";
const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";

/// transformers' names, and llama.cpp's.
const NAMES: [(&str, &str); 16] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers.", "blk."),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// The name in a GGUF file of the tensor that transformers calls `name`.
pub fn tensor_name(family: &Family, name: &str) -> String {
    let after_attention = if family.has_output_norms { "post_attention_norm" } else { "ffn_norm" };
    let name = name.replace("post_attention_layernorm", after_attention);
    NAMES.iter().fold(name, |name, (from, to)| name.replace(from, to))
}

/// transformers' name and the shape of each tensor.
pub fn shapes(config: &Config) -> impl Iterator<Item = (String, Vec<usize>)> {
    let &Config { family, head_dim, .. } = config;
    let hidden = config.hidden_size;
    let inner = config.intermediate_size;
    let queries = config.num_attention_heads * head_dim;
    let keys = config.kv_heads * head_dim;
    let mut once = vec![
        ("model.embed_tokens.weight".to_owned(), vec![config.vocab_size, hidden]),
        ("model.norm.weight".to_owned(), vec![hidden]),
    ];
    if !config.tie_word_embeddings {
        once.push(("lm_head.weight".to_owned(), vec![config.vocab_size, hidden]));
    }
    let mut layer = vec![
        ("input_layernorm.weight", vec![hidden]),
        ("self_attn.q_proj.weight", vec![queries, hidden]),
        ("self_attn.k_proj.weight", vec![keys, hidden]),
        ("self_attn.v_proj.weight", vec![keys, hidden]),
        ("self_attn.o_proj.weight", vec![hidden, queries]),
        ("post_attention_layernorm.weight", vec![hidden]),
        ("mlp.gate_proj.weight", vec![inner, hidden]),
        ("mlp.up_proj.weight", vec![inner, hidden]),
        ("mlp.down_proj.weight", vec![hidden, inner]),
    ];
    if family.has_qkv_bias {
        layer.push(("self_attn.q_proj.bias", vec![queries]));
        layer.push(("self_attn.k_proj.bias", vec![keys]));
        layer.push(("self_attn.v_proj.bias", vec![keys]));
    }
    if family.has_qk_norm {
        layer.push(("self_attn.q_norm.weight", vec![head_dim]));
        layer.push(("self_attn.k_norm.weight", vec![head_dim]));
    }
    if family.has_output_norms {
        layer.push(("pre_feedforward_layernorm.weight", vec![hidden]));
        layer.push(("post_feedforward_layernorm.weight", vec![hidden]));
    }
    let layers = (0..config.layers()).flat_map(move |index| {
        layer
            .clone()
            .into_iter()
            .map(move |(name, dims)| (format!("model.layers.{index}.{name}"), dims))
    });
    once.into_iter().chain(layers)
}

impl Gguf {
    pub fn family(&self) -> Result<&'static Family> {
        let architecture = self.metadata.get("general.architecture")?;
        Family::find("architecture", architecture, |family| family.gguf_name)
    }

    /// The file's name of the tensor that transformers calls `name`.
    pub fn name_of(&self, name: &str) -> Result<String> {
        Ok(tensor_name(self.family()?, name))
    }

    /// The full name of a key that begins with the model's architecture.
    fn key(&self, key: &str) -> Result<String> {
        Ok(format!("{}.{key}", self.family()?.gguf_name))
    }

    fn setting<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.metadata.find(&self.key(key)?)
    }

    fn size(&self, key: &str) -> Result<usize> {
        self.metadata.get(&self.key(key)?)
    }

    fn positive(&self, key: &str) -> Result<Option<f32>> {
        let value = self.setting::<f32>(key)?;
        if let Some(value) = value.filter(|value| !(value.is_finite() && *value > 0.0)) {
            bail!("{} is {value}, expected a positive number", self.key(key)?);
        }
        Ok(value)
    }

    /// The model's settings, which agree with its tensors.
    pub fn config(&self) -> Result<Config> {
        let family = self.family()?;
        let experts = self.setting::<usize>("expert_count")?.unwrap_or(0);
        ensure!(
            experts == 0,
            "{} is {experts}: experts are not implemented",
            self.key("expert_count")?
        );
        let is_causal = self.setting("attention.causal")?.unwrap_or(true);
        ensure!(is_causal, "{} false is not implemented", self.key("attention.causal")?);

        let hidden = self.size("embedding_length")?;
        let heads = self.size("attention.head_count")?;
        let head_dim = self.setting("attention.key_length")?.unwrap_or(hidden / heads.max(1));
        for key in ["attention.value_length", "rope.dimension_count"] {
            let found = self.setting(key)?.unwrap_or(head_dim);
            ensure!(
                found == head_dim,
                "{} is {found}, expected the heads' {head_dim}",
                self.key(key)?
            );
        }
        // The config has an entry for each layer, so the tensors must vouch for their number first.
        let layers = self.size("block_count")?;
        for index in 0..layers {
            self.tensor(&format!("blk.{index}.attn_norm.weight"))?;
        }
        let epsilon = "attention.layer_norm_rms_epsilon";
        let Some(rms_norm_eps) = self.positive(epsilon)? else {
            bail!("{} is missing", self.key(epsilon)?)
        };
        // The files do not record this. Gemma 2 and Gemma 3 of 27B are the models that depart from the
        // usual scale, and llama.cpp knows them by their depth.
        let is_gemma_27b = matches!((family.gguf_name, layers), ("gemma2", 46) | ("gemma3", 62));
        let query_scalar = if is_gemma_27b { hidden / heads.max(1) } else { head_dim };

        let mut json = json!({
            "model_type": family.model_type,
            "vocab_size": self.setting("vocab_size")?.unwrap_or(self.tensor(EMBEDDING)?.dims[0]),
            "hidden_size": hidden,
            "intermediate_size": self.size("feed_forward_length")?,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": self.setting::<usize>("attention.head_count_kv")?,
            "head_dim": head_dim,
            "max_position_embeddings": self.size("context_length")?,
            "rms_norm_eps": rms_norm_eps,
            "tie_word_embeddings": !self.tensors.contains_key(HEAD),
            "rope_scaling": self.rope_scaling()?,
            "query_pre_attn_scalar": query_scalar,
        });
        // The second key of each pair is Ollama's. Without either, the family's default holds.
        for (field, keys) in [
            ("rope_theta", ["rope.freq_base", "rope.global.freq_base"]),
            ("rope_local_base_freq", ["rope.freq_base_swa", "rope.local.freq_base"]),
        ] {
            if let Some(theta) = self.positive(keys[0])?.or(self.positive(keys[1])?) {
                json[field] = theta.into();
            }
        }
        for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
            if let Some(cap) = self.setting::<f32>(key)? {
                json[key] = Some(cap).filter(|&cap| cap != 0.0).into();
            }
        }
        self.add_windows(&mut json)?;
        let mut config = Config::parse(json)?;
        self.check_tensors(&config)?;
        config.score_scale = self.positive("attention.scale")?.or(config.score_scale);
        self.divide_by_rope_factors(&mut config.rope.frequencies)?;
        Ok(config)
    }

    /// The converter keeps only Gemma's windows, and llama.cpp uses no others.
    fn add_windows(&self, json: &mut Value) -> Result<()> {
        let family = self.family()?;
        if family.windows != Windows::Periodic {
            return Ok(());
        }
        match self.setting::<usize>("attention.sliding_window")? {
            Some(tokens) => {
                json["sliding_window"] = Some(tokens).filter(|&tokens| tokens > 0).into()
            }
            // Early files of Gemma 2 rely on its default. Those of Gemma 3 name any window that they have.
            None if family.gguf_name == "gemma2" => {}
            None => json["sliding_window"] = Value::Null,
        }
        let pattern = "attention.sliding_window_pattern";
        if let Ok(Some(windowed)) = self.setting::<Vec<bool>>(pattern) {
            let kind =
                |is_windowed| if is_windowed { "sliding_attention" } else { "full_attention" };
            json["layer_types"] = windowed.into_iter().map(kind).collect();
        } else if let Some(period) = self.setting::<usize>(pattern)? {
            json["sliding_window_pattern"] = period.into();
        }
        Ok(())
    }

    /// The file's scaling, as a config's `rope_scaling`.
    fn rope_scaling(&self) -> Result<Value> {
        for (key, neutral) in
            [("attn_factor", 1.0), ("yarn_ext_factor", 1.0), ("yarn_log_multiplier", 0.0)]
        {
            let key = format!("rope.scaling.{key}");
            let value = self.setting::<f32>(&key)?.unwrap_or(neutral);
            ensure!(value == neutral, "{} {value} is not implemented", self.key(&key)?);
        }
        let kind = self.setting("rope.scaling.type")?.unwrap_or("linear");
        if kind == "none" {
            return Ok(Value::Null);
        }
        // The converter writes either of two settings under this key, of which transformers uses only one.
        if let Some(factor) = self.setting::<f32>("rope.scaling.yarn_attn_factor")? {
            warn(format_args!(
                "yarn_attn_factor {factor} is ambiguous, and is ignored as in llama.cpp"
            ));
        }
        let mut scaling = json!({
            "rope_type": kind,
            "original_max_position_embeddings": self.setting::<usize>("rope.scaling.original_context_length")?,
            "beta_fast": self.positive("rope.scaling.yarn_beta_fast")?,
            "beta_slow": self.positive("rope.scaling.yarn_beta_slow")?,
            "truncate": self.setting::<bool>("rope.scaling.yarn_truncate")?,
        });
        match self.positive("rope.scaling.factor")?.or(self.positive("rope.scale_linear")?) {
            Some(factor) => scaling["factor"] = factor.into(),
            None if kind == "linear" => return Ok(Value::Null),
            None => {}
        }
        Ok(scaling)
    }

    fn divide_by_rope_factors(&self, frequencies: &mut [f32]) -> Result<()> {
        if !self.tensors.contains_key(ROPE_FACTORS) {
            return Ok(());
        }
        self.check_shape(ROPE_FACTORS, &[frequencies.len()])?;
        let divisors = self.quantized(ROPE_FACTORS, &Device::Cpu)?.dequantize(&Device::Cpu)?;
        for (frequency, divisor) in frequencies.iter_mut().zip(divisors.to_vec1::<f32>()?) {
            *frequency /= divisor;
        }
        Ok(())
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
            let name = tensor_name(config.family, &name);
            self.check_shape(&name, &dims)?;
            unused.remove(name.as_str());
        }
        if let Some(name) = unused.first() {
            let architecture = config.family.gguf_name;
            bail!("tensor {name} has no place in our {architecture} of {} layers", config.layers());
        }
        Ok(())
    }
}
