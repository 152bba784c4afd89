//! A model's files, from a local folder or the Hugging Face Hub.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::shards::Shards;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub struct ModelFiles {
    model: String,
    /// `None` for a folder.
    hub: Option<HFClientSync>,
}

impl ModelFiles {
    /// `model` is a folder, or an ID such as [`DEFAULT_MODEL`].
    pub fn new(model: &str) -> Result<Self> {
        let is_id = model.split('/').count() <= 2
            && model.split('/').all(|part| part.starts_with(char::is_alphanumeric));
        let hub = match Path::new(model) {
            folder if folder.is_dir() => None,
            other if is_id && !other.exists() => Some(HFClientSync::new()?),
            _ => bail!(
                "model `{model}` is neither a GGUF file, a folder nor an ID such as {DEFAULT_MODEL}"
            ),
        };
        Ok(Self { model: model.to_owned(), hub })
    }

    /// The path of a file that the model may lack.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        let Some(hub) = &self.hub else {
            return Ok(Some(Path::new(&self.model).join(name)).filter(|path| path.is_file()));
        };
        let (owner, repository) = hf_hub::split_id(&self.model);
        let repository = hub.model(owner, repository);
        let file = || repository.download_file().filename(name);
        // The cache comes first, so that a second run is quick and works offline.
        let found = match file().local_files_only(true).send() {
            Err(HFError::LocalEntryNotFound { .. }) => {
                let bar = DownloadBar { name: name.to_owned(), bar: OnceLock::new() };
                file().progress(Progress::new(bar)).send()
            }
            cached => cached,
        };
        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            // Offline, a model that was fetched before has all the optional files that it will get.
            Err(HFError::Request { .. }) if self.is_cached(hub) => Ok(None),
            Err(error) => {
                Err(error).with_context(|| format!("cannot fetch {name} of `{}`", self.model))
            }
        }
    }

    fn is_cached(&self, hub: &HFClientSync) -> bool {
        let (owner, repository) = hf_hub::split_id(&self.model);
        let repository = hub.model(owner, repository);
        ["model.safetensors", "model.safetensors.index.json"].into_iter().any(|name| {
            repository.download_file().filename(name).local_files_only(true).send().is_ok()
        })
    }

    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.with_context(|| format!("cannot find {name} of model `{}`", self.model))
    }

    /// The contents of an optional JSON file, or `null`.
    pub fn json_or_null(&self, name: &str) -> Result<serde_json::Value> {
        self.find(name)?.map_or(Ok(serde_json::Value::Null), |path| read_json(&path))
    }

    /// The weights, from one safetensors file or from shards.
    pub fn weights(&self, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        let paths = if let Some(whole) = self.find("model.safetensors")? {
            vec![whole]
        } else if let Some(index) = self.find("model.safetensors.index.json")? {
            let shards: BTreeSet<_> =
                read_json::<Index>(&index)?.weight_map.into_values().collect();
            shards.iter().map(|shard| self.require(shard)).collect::<Result<_>>()?
        } else {
            bail!(
                "cannot find model.safetensors or model.safetensors.index.json of model `{}`",
                self.model
            );
        };
        let shards = Shards::open(paths)
            .with_context(|| format!("cannot read the safetensors of `{}`", self.model))?;
        Ok(VarBuilder::from_backend(Box::new(shards), dtype, device.clone()))
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || -> Result<T> {
        let text = std::fs::read_to_string(path)?;
        Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

struct DownloadBar {
    name: String,
    /// Made when the download starts, so that a missing file draws nothing.
    bar: OnceLock<ProgressBar>,
}

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match (event, self.bar.get()) {
            (DownloadEvent::Start { total_bytes, .. }, None) => {
                let style =
                    ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
                let bar = ProgressBar::new(*total_bytes)
                    .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
                    .with_message(self.name.clone())
                    .with_finish(ProgressFinish::AndClear);
                _ = self.bar.set(bar);
            }
            (DownloadEvent::Progress { files }, Some(bar)) => {
                files.iter().for_each(|file| bar.set_position(file.bytes_completed));
            }
            (DownloadEvent::AggregateProgress { bytes_completed, .. }, Some(bar)) => {
                bar.set_position(*bytes_completed);
            }
            (DownloadEvent::Complete, Some(bar)) => bar.finish_and_clear(),
            _ => {}
        }
    }
}
