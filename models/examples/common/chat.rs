//! From a prompt to tokens, and which tokens end an answer.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};
use tokenizers::Tokenizer;

use super::config::{Config, end_tokens};
use super::console::warn;
use super::files::{ModelFiles, read_json, read_text, refuse_lfs_pointer};
use super::template::{Message, Template};

/// Tokenizing takes over a hundred times a text's size in memory. This is about four million tokens.
const MAX_PROMPT_BYTES: usize = 16 << 20;

pub enum Prompt {
    /// A user's turn, or raw text.
    Text(String),
    Messages(Vec<Message>),
}

pub struct Chat {
    pub tokenizer: Tokenizer,
    pub end_tokens: Vec<u32>,
    /// The tokens that the tokenizer and the model both have. Many models pad their logits.
    pub vocabulary: usize,
    /// A longer text is refused before it is tokenized.
    max_prompt_bytes: usize,
    template: Option<Template>,
}

impl Chat {
    pub fn new(
        tokenizer: Tokenizer,
        config: &Config,
        end_tokens: Vec<u32>,
        template: Option<Template>,
    ) -> Self {
        let tokens = tokenizer.get_vocab(true);
        let last_token = tokens.values().copied().fold(0, u32::max);
        let vocabulary = config.vocab_size.min(last_token as usize + 1);
        let longest_token = tokens.keys().map(String::len).fold(0, usize::max);
        let max_prompt_bytes = config.context.saturating_mul(longest_token).min(MAX_PROMPT_BYTES);
        Self { tokenizer, end_tokens, vocabulary, max_prompt_bytes, template }
    }

    pub fn load(files: &ModelFiles, config: &Config) -> Result<Self> {
        Self::with_tokenizer(files, config, read_tokenizer(&files.require("tokenizer.json")?)?)
    }

    pub fn with_tokenizer(
        files: &ModelFiles,
        config: &Config,
        tokenizer: Tokenizer,
    ) -> Result<Self> {
        let settings = files.optional_json("tokenizer_config.json")?;
        let special_tokens =
            special_tokens(&settings, &files.optional_json("special_tokens_map.json")?);
        let source = match files.find("chat_template.jinja")? {
            Some(path) => Some(read_text(&path)?),
            None => template_source(&settings["chat_template"]).context("tokenizer_config.json")?,
        };
        let template = source.map(|source| Template::new(&source, &special_tokens)).transpose()?;

        // Models name their end tokens in any of three places.
        let generation = files.optional_json("generation_config.json")?;
        let mut ends = config.end_tokens.clone();
        ends.extend(end_tokens(&generation).context("generation_config.json")?);
        let named_end = special_tokens.get("eos_token").and_then(Value::as_str);
        ends.extend(named_end.and_then(|token| tokenizer.token_to_id(token)));
        Ok(Self::new(tokenizer, config, ends, template))
    }

    /// The prompt as a user's turn, or as it stands if `raw` or the model has no chat template.
    pub fn encode(&self, prompt: &str, raw: bool) -> Result<Vec<u32>> {
        self.check_size(prompt.len())?;
        match raw || self.template.is_none() {
            true => self.tokenize(prompt, true),
            false => self.encode_messages(&[Message::new("user", prompt)]),
        }
    }

    /// A conversation, up to where the assistant's next turn begins.
    pub fn encode_messages(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self.template.as_ref().context("the model has no chat template")?;
        let text = template.render(messages).context("cannot apply the chat template")?;
        self.check_size(text.len())?;
        // A template writes its own special tokens.
        self.tokenize(&text, false)
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        let limit = self.max_prompt_bytes;
        ensure!(
            bytes <= limit,
            "the prompt has {bytes} bytes, more than the limit of {limit} for this model's context"
        );
        Ok(())
    }

    fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, add_special_tokens);
        let tokens = encoding.map_err(|error| anyhow!("cannot tokenize the prompt: {error}"))?;
        ensure!(!tokens.is_empty(), "the prompt is empty once it is tokenized");
        Ok(tokens.get_ids().to_vec())
    }
}

pub fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    refuse_lfs_pointer(path)?;
    let unreadable = |error| anyhow!("cannot read {}: {error}", path.display());
    let mut tokenizer: Tokenizer = read_json(path)?;
    // A prompt that is too long must be refused, not cut short.
    tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
    Ok(tokenizer)
}

/// The field holds one template, or a list of named ones.
fn template_source(field: &Value) -> Result<Option<String>> {
    let source = match field {
        Value::Null => return Ok(None),
        Value::Array(named) => {
            let Some(default) = named.iter().find(|entry| entry["name"] == "default") else {
                warn("no chat template is named default, so prompts are continued as they stand");
                return Ok(None);
            };
            &default["template"]
        }
        single => single,
    };
    let text =
        source.as_str().with_context(|| format!("chat_template is {source}, expected text"))?;
    Ok(Some(text.to_owned()))
}

/// The text of each named token, such as `bos_token`, from `tokenizer_config.json` and the older
/// `special_tokens_map.json`.
fn special_tokens(settings: &Value, older: &Value) -> Map<String, Value> {
    // Later sources win. transformers prefers the older file unless the settings list their added tokens.
    let is_recent = !settings["added_tokens_decoder"].is_null();
    let files = if is_recent { [older, settings] } else { [settings, older] };
    let sources = files.into_iter().flat_map(|file| [file, &file["extra_special_tokens"]]);
    let fields = sources.filter_map(Value::as_object).flatten();
    let tokens = fields.filter(|(name, _)| name.ends_with("_token")).filter_map(|(name, token)| {
        let text = token.as_str().or(token["content"].as_str())?;
        Some((name.clone(), text.into()))
    });
    tokens.collect()
}
