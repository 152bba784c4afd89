//! From a prompt to tokens, and which tokens end an answer.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::{Environment, Error, ErrorKind, context};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::Tokenizer;

use super::config::Config;
use super::files::{ModelFiles, read_json};

pub enum Prompt {
    /// A user's turn, or raw text.
    Text(String),
    Messages(Vec<Message>),
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

pub struct Chat {
    pub tokenizer: Tokenizer,
    pub end_tokens: Vec<u32>,
    /// The tokens that the tokenizer and the model both have. Many models pad their logits.
    pub vocabulary: usize,
    /// `tokenizer_config.json`, what a GGUF file has of it, or null.
    settings: Value,
    template: Option<String>,
}

impl Chat {
    pub fn new(
        tokenizer: Tokenizer,
        config: &Config,
        end_tokens: Vec<u32>,
        settings: Value,
        template: Option<String>,
    ) -> Self {
        let last_token = tokenizer.get_vocab(true).into_values().fold(0, u32::max);
        let vocabulary = config.vocab_size.min(last_token as usize + 1);
        Self { tokenizer, end_tokens, vocabulary, settings, template }
    }

    pub fn load(files: &ModelFiles, config: &Config) -> Result<Self> {
        Self::with_tokenizer(files, config, read_tokenizer(&files.require("tokenizer.json")?)?)
    }

    pub fn with_tokenizer(
        files: &ModelFiles,
        config: &Config,
        tokenizer: Tokenizer,
    ) -> Result<Self> {
        let settings = files.json_or_null("tokenizer_config.json")?;
        let template = match &settings["chat_template"] {
            Value::Array(named) => {
                named.iter().find(|t| t["name"] == "default").and_then(|t| t["template"].as_str())
            }
            single => single.as_str(),
        };
        let template = match files.find("chat_template.jinja")? {
            Some(path) => {
                Some(std::fs::read_to_string(path).context("cannot read chat_template.jinja")?)
            }
            None => template.map(str::to_owned),
        };

        // Models name their end tokens in any of three places, as one or as a list.
        let generation = files.json_or_null("generation_config.json")?;
        let end_tokens = [&config.eos_token_id, &generation["eos_token_id"]]
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| u32::try_from(id.as_u64()?).ok())
            .chain(tokenizer.token_to_id(special_token(&settings, "eos_token")))
            .collect();
        Ok(Self::new(tokenizer, config, end_tokens, settings, template))
    }

    /// The prompt as a user's turn, or as it stands if `raw` or the model has no chat template.
    pub fn encode(&self, prompt: &str, raw: bool) -> Result<Vec<u32>> {
        match raw || self.template.is_none() {
            true => self.tokenize(prompt, true),
            false => self.encode_messages(&[Message::new("user", prompt)]),
        }
    }

    /// A conversation, up to where the assistant's next turn begins.
    pub fn encode_messages(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self.template.as_deref().context("the model has no chat template")?;
        let text = self.render(template, messages).context("cannot apply the chat template")?;
        // A template writes its own special tokens.
        self.tokenize(&text, false)
    }

    fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode(text, add_special_tokens);
        let tokens = encoding.map_err(|error| anyhow!("cannot tokenize the prompt: {error}"))?;
        ensure!(!tokens.is_empty(), "the prompt is empty once it is tokenized");
        Ok(tokens.get_ids().to_vec())
    }

    fn render(&self, template: &str, messages: &[Message]) -> Result<String, Error> {
        // Templates are written for transformers' Jinja settings, and call Python's string methods.
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        let variables = context! {
            messages,
            add_generation_prompt => true,
            bos_token => special_token(&self.settings, "bos_token"),
            eos_token => special_token(&self.settings, "eos_token"),
        };
        jinja.render_str(template, variables)
    }
}

pub fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let unreadable = |error| anyhow!("cannot read {}: {error}", path.display());
    let mut tokenizer: Tokenizer = read_json(path)?;
    // A prompt that is too long must be refused, not cut short.
    tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
    Ok(tokenizer)
}

fn special_token<'a>(settings: &'a Value, name: &str) -> &'a str {
    settings[name].as_str().or(settings[name]["content"].as_str()).unwrap_or_default()
}
