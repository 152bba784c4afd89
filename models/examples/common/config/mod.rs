//! A model's `config.json`, read as transformers reads it.

pub mod family;
pub mod rope;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};
use candle_decode::kv_cache::LayerShape;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::family::{Activation, Family, Windows, with_defaults};
use self::rope::{RopeConfig, Surroundings};
use super::files::{ModelFiles, read_json};

/// The largest head that the crate's attention takes.
const MAX_HEAD_DIM: usize = 512;
/// No model comes near this, and the limit keeps a damaged config from exhausting memory.
const MAX_LAYERS: usize = 4096;

#[derive(Clone)]
pub struct Config {
    pub family: &'static Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The sliding window of each layer, if it has one.
    pub windows: Vec<Option<usize>>,
    /// The most tokens that a sequence may have.
    pub context: usize,
    pub rms_norm_eps: f64,
    pub tie_word_embeddings: bool,
    pub rope: RopeConfig,
    /// The RoPE of windowed layers, where the family gives them their own.
    pub local_rope: Option<RopeConfig>,
    /// Attention scores are multiplied by this, if not by the usual `1 / sqrt(head_dim)`.
    pub score_scale: Option<f32>,
    pub score_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    pub end_tokens: Vec<u32>,
}

/// The fields as they are written, once the family's defaults are filled in.
#[derive(Deserialize)]
struct Fields {
    vocab_size: NonZeroUsize,
    hidden_size: NonZeroUsize,
    intermediate_size: NonZeroUsize,
    num_hidden_layers: NonZeroUsize,
    num_attention_heads: NonZeroUsize,
    num_key_value_heads: Option<NonZeroUsize>,
    head_dim: Option<usize>,
    max_position_embeddings: NonZeroUsize,
    rms_norm_eps: Option<f64>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f32>,
    rope_local_base_freq: Option<f32>,
    rope_scaling: Option<Object>,
    /// transformers 5 writes the three fields above into this one.
    rope_parameters: Option<Object>,
    original_max_position_embeddings: Option<f32>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    sliding_window_pattern: Option<NonZeroUsize>,
    layer_types: Option<Vec<LayerType>>,
    query_pre_attn_scalar: Option<f32>,
    attn_logit_softcapping: Option<f32>,
    final_logit_softcapping: Option<f32>,
}

type Object = serde_json::Map<String, Value>;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Config {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        Self::parse(read_json(&files.require("config.json")?)?).context("config.json")
    }

    pub fn parse(json: Value) -> Result<Self> {
        ensure!(json.is_object(), "it is no JSON object");
        let json = text_model(json);
        let family = family_of(&json)?;
        refuse_what_is_lacking(&json, family)?;
        let end_tokens = end_tokens(&json)?;
        let fields: Fields = from_json(&with_defaults(json, (family.defaults)()))?;

        let heads = fields.num_attention_heads.get();
        let kv_heads = fields.num_key_value_heads.map_or(heads, NonZeroUsize::get);
        ensure!(
            heads.is_multiple_of(kv_heads),
            "num_attention_heads is {heads}, expected a multiple of num_key_value_heads, {kv_heads}"
        );
        let head_dim = fields.head_dim.unwrap_or(fields.hidden_size.get() / heads);
        ensure!(
            (2..=MAX_HEAD_DIM).contains(&head_dim) && head_dim.is_multiple_of(2),
            "head_dim is {head_dim}, expected an even number from 2 to {MAX_HEAD_DIM}"
        );
        ensure!(
            heads.checked_mul(3 * head_dim).is_some(),
            "num_attention_heads is {heads}, which is too many"
        );
        let (rope, local_rope) = fields.ropes(family, head_dim)?;
        let scalar = fields.query_pre_attn_scalar.filter(|&scalar| scalar != head_dim as f32);
        Ok(Self {
            family,
            vocab_size: fields.vocab_size.get(),
            hidden_size: fields.hidden_size.get(),
            intermediate_size: fields.intermediate_size.get(),
            num_attention_heads: heads,
            kv_heads,
            head_dim,
            windows: fields.windows(family)?,
            context: fields.max_position_embeddings.get().max(rope.extended_context),
            rms_norm_eps: fields.rms_norm_eps.unwrap_or(1e-6),
            tie_word_embeddings: fields.tie_word_embeddings.unwrap_or(false),
            rope,
            local_rope,
            score_scale: scalar.map(|scalar| scalar.sqrt().recip()),
            score_cap: fields.attn_logit_softcapping.filter(|_| family.caps_scores),
            logit_cap: fields.final_logit_softcapping,
            end_tokens,
        })
    }

    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    pub fn cache_layers(&self) -> Vec<LayerShape> {
        let shape = LayerShape::new(self.kv_heads, self.head_dim);
        self.windows
            .iter()
            .map(|window| window.map_or(shape, |tokens| shape.window(tokens)))
            .collect()
    }
}

impl Fields {
    fn windows(&self, family: &Family) -> Result<Vec<Option<usize>>> {
        let layers = self.num_hidden_layers.get();
        ensure!(
            layers <= MAX_LAYERS,
            "num_hidden_layers is {layers}, expected at most {MAX_LAYERS}"
        );
        let window = match family.windows {
            Windows::Never => None,
            Windows::InLastLayers if self.use_sliding_window != Some(true) => None,
            _ => self.sliding_window,
        };
        ensure!(window != Some(0), "sliding_window is 0, expected 1 or more, or null");
        if let Some(types) = &self.layer_types {
            let listed = types.len();
            ensure!(listed == layers, "layer_types has {listed} entries for {layers} layers");
        }
        let is_windowed = |layer: usize| match (&self.layer_types, family.windows) {
            (Some(types), _) => types[layer] == LayerType::SlidingAttention,
            (None, Windows::InLastLayers) => layer >= self.max_window_layers.unwrap_or(0),
            (None, Windows::Periodic) => {
                self.sliding_window_pattern.is_none_or(|period| (layer + 1) % period != 0)
            }
            (None, Windows::Always | Windows::Never) => true,
        };
        Ok((0..layers).map(|layer| window.filter(|_| is_windowed(layer))).collect())
    }

    /// The model's RoPE, and that of its windowed layers if they have their own.
    fn ropes(&self, family: &Family, head_dim: usize) -> Result<(RopeConfig, Option<RopeConfig>)> {
        let parse = |field: &str, mut parameters: Value, theta: Option<f32>| {
            if let Some(original) = self.original_max_position_embeddings {
                parameters["original_max_position_embeddings"] = original.into();
            }
            let default_theta = theta.unwrap_or(10_000.0);
            let context = self.max_position_embeddings.get();
            RopeConfig::parse(&parameters, Surroundings { head_dim, default_theta, context })
                .with_context(|| field.to_owned())
        };
        let scaling = self.rope_scaling.clone().unwrap_or_default();
        let parameters = self.rope_parameters.clone().unwrap_or_default();
        let field = if scaling.is_empty() { "rope_parameters" } else { "rope_scaling" };
        let kinds = ["full_attention", "sliding_attention"];
        let is_by_layer_type = kinds.iter().any(|&kind| parameters.contains_key(kind));
        if !family.has_local_rope {
            ensure!(
                !is_by_layer_type,
                "rope_parameters by layer type are not implemented for {}",
                family.model_type
            );
            let chosen = if scaling.is_empty() { parameters } else { scaling };
            return Ok((parse(field, chosen.into(), self.rope_theta)?, None));
        }
        ensure!(
            is_by_layer_type || parameters.is_empty(),
            "rope_parameters has neither full_attention nor sliding_attention"
        );
        let [full, sliding] = kinds.map(|kind| {
            with_defaults(parameters.get(kind).cloned().unwrap_or_default(), json!({}))
        });
        let global = parse(field, with_defaults(scaling.into(), full), self.rope_theta)?;
        let local = parse("rope_parameters", sliding, self.rope_local_base_freq)?;
        Ok((global, Some(local)))
    }
}

/// Gemma 3 with a vision tower nests its text model's config, and keeps a few of its fields outside.
fn text_model(mut json: Value) -> Value {
    if json["model_type"] != "gemma3" {
        return json;
    }
    let mut text = with_defaults(json["text_config"].take(), json!({"model_type": "gemma3_text"}));
    for field in ["eos_token_id", "tie_word_embeddings", "quantization_config"] {
        if !json[field].is_null() {
            text[field] = json[field].take();
        }
    }
    text
}

fn family_of(json: &Value) -> Result<&'static Family> {
    #[derive(Deserialize)]
    struct Names {
        model_type: Option<String>,
        architectures: Option<Vec<String>>,
    }
    let Names { model_type, architectures } = from_json(json)?;
    let class = architectures.into_iter().flatten().next();
    let family = match (&model_type, &class) {
        (Some(name), _) => Family::find("model_type", name, |family| family.model_type)?,
        (None, Some(name)) => Family::find("architectures", name, |family| family.architecture)?,
        (None, None) => &family::LLAMA,
    };
    if let Some(class) = class.filter(|class| class != family.architecture) {
        let Family { model_type, architecture, .. } = family;
        bail!(
            "architectures {class:?} (model type {model_type}) is not implemented: only {architecture} is"
        );
    }
    Ok(family)
}

/// Each of these settings would change the answer, so it must be absent or have the one value that we implement.
fn refuse_what_is_lacking(json: &Value, family: &Family) -> Result<()> {
    let activation = match family.activation {
        Activation::Silu => ("hidden_act", json!("silu")),
        Activation::Gelu => ("hidden_activation", json!("gelu_pytorch_tanh")),
    };
    let implemented = [
        activation,
        ("attention_bias", json!(family.has_qkv_bias)),
        ("mlp_bias", json!(false)),
        ("partial_rotary_factor", json!(1)),
        ("rope_interleaved", json!(false)),
        ("use_bidirectional_attention", json!(false)),
        ("quantization_config", Value::Null),
    ];
    for (field, expected) in implemented {
        let found = &json[field];
        // JSON has 1 and 1.0 as different values.
        let is_same_number = found.is_number() && found.as_f64() == expected.as_f64();
        ensure!(
            found.is_null() || *found == expected || is_same_number,
            "{field} {found} (model type {}) is not implemented: only {expected} is",
            family.model_type
        );
    }
    Ok(())
}

/// The `eos_token_id` of a config or a generation config: absent, one token, or a list.
pub fn end_tokens(json: &Value) -> Result<Vec<u32>> {
    let field = &json["eos_token_id"];
    let ids = field.as_array().map_or(std::slice::from_ref(field), Vec::as_slice);
    let mut tokens = Vec::new();
    for id in ids.iter().filter(|id| !id.is_null()) {
        let id =
            id.as_i64().with_context(|| format!("eos_token_id is {field}, expected token ids"))?;
        // Some configs write -1 for no token.
        tokens.extend(u32::try_from(id));
    }
    Ok(tokens)
}

/// Deserializes with an error that names the field.
fn from_json<T: DeserializeOwned>(json: &Value) -> Result<T> {
    serde_path_to_error::deserialize(json).map_err(|error| anyhow::Error::msg(error.to_string()))
}
