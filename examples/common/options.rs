//! The flags that choose a model, and what the programs do with them.

use std::process::ExitCode;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device};
use candle_decode::graph::GraphRunner;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::chat::Chat;
use super::config::Config;
use super::device::{self, DeviceName};
use super::files::{DEFAULT_MODEL, ModelFiles};
use super::llama::Llama;

#[derive(clap::Args)]
pub struct ModelOptions {
    /// A Hugging Face model ID, or a folder
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// Of the weights and the cache. The 16-bit ones decode about twice as fast
    #[arg(long, default_value = "f32")]
    #[arg(value_parser = PossibleValuesParser::new(["f32", "bf16", "f16"]).try_map(|name| name.parse::<DType>()))]
    dtype: DType,
    /// By default, the best one that is compiled in and present
    #[arg(long)]
    device: Option<DeviceName>,
    /// Continue a prompt as it stands, without the chat template
    #[arg(long)]
    raw: bool,
    /// On CUDA, launch each kernel of a decode step, and replay no graph
    #[arg(long)]
    no_graphs: bool,
}

/// All of a model but its weights, so that a request can be refused before they are fetched.
pub struct OpenModel<'a> {
    options: &'a ModelOptions,
    device: Device,
    files: ModelFiles,
    pub config: Config,
    pub chat: Chat,
}

impl ModelOptions {
    pub fn open(&self) -> Result<OpenModel<'_>> {
        let device = device::open(self.device)?;
        let files = ModelFiles::new(&self.model)?;
        let config = Config::load(&files)?;
        let chat = Chat::load(&files, &config)?;
        Ok(OpenModel { options: self, device, files, config, chat })
    }
}

impl OpenModel<'_> {
    /// The prompt's tokens, and how many new ones the model's context has room for.
    pub fn encode(&self, prompt: &str) -> Result<(Vec<u32>, usize)> {
        ensure!(!prompt.is_empty(), "the prompt is empty");
        let tokens = self.chat.encode(prompt, self.options.raw)?;
        let (length, context) = (tokens.len(), self.config.max_position_embeddings);
        ensure!(
            length <= context,
            "the prompt has {length} tokens, more than the model's context of {context}"
        );
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.config.vocab_size)
        {
            anyhow::bail!("the prompt has token {token}, past the model's vocabulary");
        }
        // The last new token is never fed back, so it needs no room.
        Ok((tokens, context - length + 1))
    }

    pub fn load(&self) -> Result<Llama> {
        let weights = self.files.weights(self.options.dtype, &self.device)?;
        Llama::load(&self.config, &weights).context("cannot load the weights")
    }

    pub fn runner<'m>(&self, model: &'m Llama) -> GraphRunner<'m> {
        if self.options.no_graphs { model.runner().max_graphs(0) } else { model.runner() }
    }
}

/// Prints a summary or an error to standard error.
pub fn finish(summary: Result<impl std::fmt::Display>) -> ExitCode {
    match &summary {
        Ok(summary) => eprintln!("{summary}"),
        Err(error) => eprintln!("error: {}", one_line(error)),
    }
    summary.map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS)
}

/// The causes of an error, without the backtraces that candle appends under `RUST_BACKTRACE`.
pub fn one_line(error: &Error) -> String {
    let causes =
        error.chain().map(|cause| cause.to_string().lines().next().unwrap_or("").to_owned());
    causes.collect::<Vec<_>>().join(": ")
}

pub fn per_second(tokens: usize, seconds: f64) -> f64 {
    if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 }
}
