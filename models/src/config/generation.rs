//! The sampling settings that a model's files recommend, which hold wherever a request gives none.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{from_json, require_values};
use crate::request::fields::{one_or_more, whole_number};

/// transformers' own default of `max_length`, which old configs spell out. It says nothing about the model.
const STOCK_MAX_LENGTH: usize = 20;

/// The fields are those of a `generation_config.json`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct GenerationDefaults {
    pub do_sample: Option<bool>,
    pub temperature: Option<f32>,
    #[serde(deserialize_with = "whole_number")]
    pub top_k: Option<i128>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// Only a GGUF file limits how far back the penalties look.
    #[serde(skip)]
    pub penalty_window: Option<usize>,
    pub max_new_tokens: Option<usize>,
    /// This counts the prompt too, and so does `min_length`.
    pub max_length: Option<usize>,
    pub min_new_tokens: Option<usize>,
    pub min_length: Option<usize>,
    #[serde(deserialize_with = "one_or_more")]
    pub stop_strings: Vec<String>,
    pub suppress_tokens: Option<Vec<u32>>,
    pub begin_suppress_tokens: Option<Vec<u32>>,
    pub bad_words_ids: Option<Vec<Vec<u32>>>,
    pub no_repeat_ngram_size: Option<usize>,
}

impl GenerationDefaults {
    pub fn parse(json: &Value) -> Result<Self> {
        // These are all other fields by which transformers would choose another token.
        let implemented = json!({
            "num_beams": 1, "penalty_alpha": 0, "dola_layers": null, "guidance_scale": 1,
            "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": null,
            "sequence_bias": null, "force_words_ids": null, "constraints": null,
            "forced_bos_token_id": null, "forced_eos_token_id": null,
            "exponential_decay_length_penalty": null, "encoder_repetition_penalty": 1,
            "encoder_no_repeat_ngram_size": 0, "watermarking_config": null, "token_healing": false,
            "max_time": null,
        });
        require_values(json, &implemented)?;
        let mut defaults: Self = from_json(json)?;
        defaults.max_length.take_if(|length| *length == STOCK_MAX_LENGTH);
        if defaults.do_sample == Some(false) {
            defaults.temperature = Some(0.0);
        }
        let mut bad_words = defaults.bad_words_ids.iter().flatten();
        ensure!(bad_words.all(|word| !word.is_empty()), "bad_words_ids has an empty list");
        Ok(defaults)
    }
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
