//! A model's config and weights, from either kind of file.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device};
use tokenizers::Tokenizer;

use crate::chat::TextFiles;
use crate::config::generation::GenerationDefaults;
use crate::folder::TEXT_FILES;
use crate::folder::files::{ModelFiles, read_json, refuse_lfs_pointer};
use crate::folder::shards::Shards;
use crate::gguf::{Gguf, GgufWeights};
use crate::{Config, Decoder, device};

/// A model's files, whose tensors are known to fit its config. It knows no text: [`Model`](crate::Model) adds that.
pub struct Checkpoint {
    name: String,
    config: Config,
    source: Source,
}

enum Source {
    Folder { files: Box<ModelFiles>, shards: Shards },
    Gguf(Gguf),
}

impl Checkpoint {
    /// Opens a folder, a GGUF file, or a model of the Hugging Face Hub, which is fetched unless it is cached.
    /// Of the weights, only the headers are read.
    ///
    /// # Errors
    /// If a file is missing or damaged, or has a setting or a tensor that is not implemented.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(name, &[])
    }

    /// A folder must also have the `required` files, which spares a useless download of its weights.
    pub(crate) fn open_with(name: &str, required: &[&str]) -> Result<Self> {
        let path = Path::new(name);
        let (config, source) = match path.is_file() || name.ends_with(".gguf") && !path.exists() {
            true => open_gguf(path).with_context(|| format!("cannot load {name}"))?,
            false => open_folder(name, required)?,
        };
        Ok(Self { name: name.into(), config, source })
    }

    /// The model's settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The path of one of a folder's files, such as `config.json`.
    ///
    /// # Errors
    /// If the model lacks the file, or is a GGUF file.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        match &self.source {
            Source::Folder { files, .. } => files.require(name),
            Source::Gguf(_) => bail!("{} is one file, and has no {name}", self.name),
        }
    }

    /// The dtype that suits the weights on `device`: their own, unless the device or the model cannot
    /// compute in it.
    pub fn default_dtype(&self, device: &Device) -> DType {
        let stored = match &self.source {
            Source::Folder { shards, .. } => Some(shards.dtype(&self.config)),
            Source::Gguf(file) => file.float_dtype(),
        };
        // On the CPU, quantized weights leave only the cache to choose, where f16 is the more exact.
        if device.is_cpu() {
            return stored.unwrap_or(DType::F16);
        }
        match stored {
            Some(DType::F32) => DType::F32,
            Some(DType::F16) if !self.config.family.overflows_f16 => DType::F16,
            _ if device::has_bf16(device) => DType::BF16,
            _ => DType::F32,
        }
    }

    /// Loads the weights, with RoPE tables for sequences of up to `max_length` tokens. A GGUF file's weights
    /// keep their formats, so there `dtype` is only that of a GPU's activations.
    ///
    /// # Errors
    /// If a file cannot be read, memory is short, or the model's activations would overflow `dtype`.
    pub fn load(&self, dtype: DType, device: &Device, max_length: usize) -> Result<Decoder> {
        let family = self.config.family;
        if family.overflows_f16 && dtype == DType::F16 && !device.is_cpu() {
            bail!(
                "the activations of {} overflow f16 on a GPU: use bf16 or f32",
                family.model_type
            );
        }
        let mut config = self.config.clone();
        config.context = config.context.min(max_length);
        let decoder = match &self.source {
            Source::Folder { shards, .. } => {
                Decoder::load(&config, &shards.clone().into_weights(dtype, device))
            }
            Source::Gguf(file) => Decoder::load(&config, &GgufWeights { file, dtype, device }),
        };
        decoder.context("cannot load the weights")
    }

    pub(crate) fn text_files(&self, tokenizer: Option<Tokenizer>) -> Result<TextFiles> {
        match &self.source {
            Source::Folder { files, .. } => files.text_files(tokenizer),
            Source::Gguf(file) => {
                let text_files = file.text_files(self.config.vocab_size, tokenizer);
                text_files.with_context(|| format!("cannot load {}", self.name))
            }
        }
    }

    pub(crate) fn generation_defaults(&self) -> Result<GenerationDefaults> {
        match &self.source {
            Source::Folder { files, .. } => files.generation_defaults(),
            Source::Gguf(file) => file.generation_defaults(),
        }
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("name", &self.name).finish_non_exhaustive()
    }
}

fn open_gguf(path: &Path) -> Result<(Config, Source)> {
    refuse_lfs_pointer(path)?;
    let mut file = Gguf::open(path)?;
    Ok((file.config()?, Source::Gguf(file)))
}

fn open_folder(name: &str, required: &[&str]) -> Result<(Config, Source)> {
    let files = ModelFiles::new(name)?;
    let mut config =
        Config::parse(&read_json(&files.require("config.json")?)?).context("config.json")?;
    required.iter().try_for_each(|name| files.require(name).map(drop))?;
    // The weights come last, because a cached model that has them counts as complete.
    for name in TEXT_FILES {
        files.find(name)?;
    }
    let mut shards = files.shards()?;
    config.tie_word_embeddings = config.tie_word_embeddings && shards.tie()?;
    shards.check(&config).with_context(|| format!("cannot load the weights of `{name}`"))?;
    Ok((config, Source::Folder { files: files.into(), shards }))
}
