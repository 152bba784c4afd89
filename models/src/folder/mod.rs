//! A model as transformers saves it, in a local folder or on the Hugging Face Hub.

mod download;
pub mod files;
pub mod shards;
mod tokenizer;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tokenizers::Tokenizer;

use self::files::{ModelFiles, read_text};
use self::tokenizer::TokenizerConfig;
pub use self::tokenizer::read_tokenizer;
use crate::chat::{Framing, TextFiles};
use crate::config::generation::{GenerationDefaults, end_tokens};

/// Every file but the weights and `config.json`.
pub const TEXT_FILES: [&str; 6] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
];

impl ModelFiles {
    /// Without a `tokenizer`, the folder's own is read.
    pub fn text_files(&self, tokenizer: Option<Tokenizer>) -> Result<TextFiles> {
        let config = self.optional_json("config.json")?;
        let settings = TokenizerConfig::load(self, &config)?;
        let tokenizer = match tokenizer {
            Some(tokenizer) => tokenizer,
            None => {
                let mut tokenizer = read_tokenizer(&self.require("tokenizer.json")?)?;
                settings.apply_to(&mut tokenizer).context("tokenizer_config.json")?;
                tokenizer
            }
        };
        let template = match self.find("chat_template.jinja")? {
            Some(path) => Some(Ok(read_text(&path)?)),
            None => template_source(settings.chat_template()).transpose(),
        };

        // Models name their end tokens in any of these places.
        let mut ends = Vec::new();
        for config in [&config, &config["text_config"]] {
            ends.extend(end_tokens(config).context("config.json")?);
        }
        let generation = self.optional_json("generation_config.json")?;
        ends.extend(end_tokens(&generation).context("generation_config.json")?);
        ends.extend(settings.end_token(&tokenizer).and_then(|token| tokenizer.token_to_id(&token)));
        Ok(TextFiles {
            named_tokens: settings.named_tokens(&tokenizer),
            tokenizer,
            template,
            chat_framing: Framing::default(),
            end_tokens: ends,
        })
    }

    /// Older models keep these settings in `config.json`, where transformers looks for want of their own file.
    pub fn generation_defaults(&self) -> Result<GenerationDefaults> {
        let has_own_file = self.find("generation_config.json")?.is_some();
        let name = if has_own_file { "generation_config.json" } else { "config.json" };
        GenerationDefaults::parse(&self.optional_json(name)?).context(name)
    }
}

/// The field holds one template, or several with names: as a list or as an object.
fn template_source(field: &Value) -> Result<Option<String>> {
    let source = match field {
        Value::Null => return Ok(None),
        Value::Array(named) => {
            let default = named.iter().find(|entry| entry["name"] == "default");
            default.map_or(&Value::Null, |entry| &entry["template"])
        }
        Value::Object(_) => &field["default"],
        single => single,
    };
    match source {
        Value::String(text) => Ok(Some(text.clone())),
        Value::Null => bail!("tokenizer_config.json has chat templates, but none is named default"),
        other => bail!("tokenizer_config.json: chat_template is {other}, expected text"),
    }
}
