//! The flags that choose a model, and what the programs do with them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache};
use candle_decode::scheduler::{Scheduler, SchedulerConfig};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tokenizers::Tokenizer;

use super::chat::{Chat, Prompt, read_tokenizer};
use super::config::Config;
use super::decoder::Decoder;
use super::device::{self, DeviceName};
use super::engine::{Drafter, Engine};
use super::files::{DEFAULT_MODEL, ModelFiles, refuse_lfs_pointer};
use super::gguf::{Gguf, GgufWeights};

#[derive(clap::Args)]
pub struct ModelOptions {
    /// A Hugging Face model ID, a folder, or a GGUF file
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// A tokenizer.json to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// Of the weights. The 16-bit ones decode about twice as fast. A GGUF file's weights keep their formats
    #[arg(long, default_value = "f32")]
    #[arg(value_parser = PossibleValuesParser::new(["f32", "bf16", "f16"]).try_map(|name| name.parse::<DType>()))]
    dtype: DType,
    /// Of the keys and values. By default, the same as --dtype
    #[arg(long)]
    cache_dtype: Option<CacheDtype>,
    /// By default, the best one that is compiled in and present
    #[arg(long)]
    device: Option<DeviceName>,
    /// Continue a prompt as it stands, without the chat template
    #[arg(long)]
    raw: bool,
    /// On CUDA, launch each kernel of a decode step, and replay no graph
    #[arg(long)]
    no_graphs: bool,
    /// Let bf16 weights round their inputs to bf16, which is faster with AVX-512 BF16
    #[arg(long)]
    round_activations: bool,
    /// Guess several tokens, and check them in one forward pass
    #[arg(long)]
    draft: Option<Drafter>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CacheDtype {
    F32,
    Bf16,
    F16,
    Fp8,
}

impl From<CacheDtype> for DType {
    fn from(dtype: CacheDtype) -> Self {
        match dtype {
            CacheDtype::F32 => Self::F32,
            CacheDtype::Bf16 => Self::BF16,
            CacheDtype::F16 => Self::F16,
            CacheDtype::Fp8 => Self::F8E4M3,
        }
    }
}

enum Source {
    Files(ModelFiles),
    Gguf(Gguf),
}

/// All of a model but its weights, so that a request can be refused before they are fetched.
pub struct OpenModel<'a> {
    options: &'a ModelOptions,
    device: Device,
    source: Source,
    pub config: Config,
    pub chat: Chat,
}

impl ModelOptions {
    pub fn open(&self) -> Result<OpenModel<'_>> {
        let device = device::open(self.device)?;
        let tokenizer = self.tokenizer.as_deref().map(read_tokenizer).transpose()?;
        let path = Path::new(&self.model);
        let (source, config, chat) =
            if path.is_file() || self.model.ends_with(".gguf") && !path.exists() {
                open_gguf(path, tokenizer).with_context(|| format!("cannot load {}", self.model))?
            } else {
                open_files(&self.model, tokenizer)?
            };
        Ok(OpenModel { options: self, device, source, config, chat })
    }
}

fn open_gguf(path: &Path, tokenizer: Option<Tokenizer>) -> Result<(Source, Config, Chat)> {
    refuse_lfs_pointer(path)?;
    let file = Gguf::open(path)?;
    let config = file.config()?;
    let chat = file.chat(&config, tokenizer)?;
    Ok((Source::Gguf(file), config, chat))
}

fn open_files(model: &str, tokenizer: Option<Tokenizer>) -> Result<(Source, Config, Chat)> {
    let files = ModelFiles::new(model)?;
    let config = Config::load(&files)?;
    let chat = match tokenizer {
        Some(tokenizer) => Chat::with_tokenizer(&files, &config, tokenizer)?,
        None => Chat::load(&files, &config)?,
    };
    Ok((Source::Files(files), config, chat))
}

impl OpenModel<'_> {
    /// The prompt's tokens, and how many new ones the model's context has room for.
    pub fn encode(&self, prompt: &Prompt) -> Result<(Vec<u32>, usize)> {
        let tokens = match prompt {
            Prompt::Text(text) => {
                ensure!(!text.is_empty(), "the prompt is empty");
                self.chat.encode(text, self.options.raw)?
            }
            Prompt::Messages(messages) => {
                ensure!(!messages.is_empty(), "the list is empty");
                ensure!(!self.options.raw, "roles need the chat template, which --raw leaves out");
                self.chat.encode_messages(messages)?
            }
        };
        let length = tokens.len();
        let context = self.config.context;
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

    /// A cache is larger than the RoPE tables for as many tokens, so making it first refuses a size that
    /// memory cannot hold before anything is computed.
    pub fn new_cache(&self, capacity: Capacity) -> Result<KvCache> {
        let dtype = self.options.cache_dtype.map_or(self.options.dtype, DType::from);
        Ok(KvCache::new(
            &CacheConfig::new(self.config.cache_layers(), dtype, capacity),
            &self.device,
        )?)
    }

    /// The model for sequences of up to `tokens`. RoPE tables for its whole context could be vast.
    pub fn load(&self, tokens: usize) -> Result<Decoder> {
        let mut config = self.config.clone();
        config.context = config.context.min(tokens);
        let dtype = self.options.dtype;
        let device = &self.device;
        let model = match &self.source {
            Source::Files(files) => {
                let mut shards = files.shards()?;
                config.tie_word_embeddings = config.tie_word_embeddings && shards.tie()?;
                Decoder::load(&config, &shards.into_weights(dtype, device))
            }
            Source::Gguf(file) => Decoder::load(&config, &GgufWeights { file, dtype, device }),
        };
        let mut model = model.context("cannot load the weights")?;
        if self.options.round_activations {
            model.round_activations();
        }
        Ok(model)
    }

    pub fn engine<'m>(&self, model: &'m Decoder, cache: KvCache) -> Result<Engine<'m>> {
        // The scheduler's default budget of tokens for a step is then the only limit on running answers.
        let config = SchedulerConfig::new(self.config.vocab_size)
            .context(self.config.context)
            .max_running(usize::MAX);
        let runner =
            if self.options.no_graphs { model.runner().max_graphs(0) } else { model.runner() };
        Ok(Engine {
            scheduler: Scheduler::new(cache, config)?,
            runner,
            drafter: self.options.draft,
        })
    }
}
