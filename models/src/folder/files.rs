//! A model's files, from a local folder or the Hugging Face Hub.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::download::{HubSettings, Snapshot};
use super::shards::Shards;
use crate::DEFAULT_MODEL;

pub const SINGLE_WEIGHTS: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

pub struct ModelFiles {
    model: String,
    /// A folder has none.
    snapshot: Option<Snapshot>,
}

impl ModelFiles {
    /// `model` is a folder, or an ID such as [`DEFAULT_MODEL`].
    pub fn new(model: &str) -> Result<Self> {
        let is_id = model.split('/').count() <= 2
            && model.split('/').all(|part| part.starts_with(char::is_alphanumeric));
        let snapshot = match Path::new(model) {
            folder if folder.is_dir() => None,
            other if is_id && !other.exists() => {
                let snapshot = Snapshot::open(model, HubSettings::from_env()?);
                Some(snapshot.with_context(|| format!("cannot fetch `{model}`"))?)
            }
            _ => bail!(
                "model `{model}` is neither a GGUF file, a folder nor an ID such as {DEFAULT_MODEL}"
            ),
        };
        Ok(Self { model: model.to_owned(), snapshot })
    }

    /// The path of a file that the model may lack.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = match &self.snapshot {
            Some(snapshot) => snapshot
                .find(name)
                .with_context(|| format!("cannot fetch {name} of `{}`", self.model))?,
            None => Some(Path::new(&self.model).join(name)).filter(|path| path.is_file()),
        };
        path.iter().try_for_each(|path| refuse_lfs_pointer(path))?;
        Ok(path)
    }

    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.with_context(|| format!("cannot find {name} of model `{}`", self.model))
    }

    /// The contents of an optional JSON file, or an empty object.
    pub fn optional_json(&self, name: &str) -> Result<serde_json::Value> {
        let object: Option<serde_json::Map<_, _>> =
            self.find(name)?.map(|path| read_json(&path)).transpose()?;
        Ok(object.unwrap_or_default().into())
    }

    /// The weights, from one safetensors file or from shards.
    pub fn shards(&self) -> Result<Shards> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        let mut places = HashMap::new();
        let mut paths = BTreeMap::new();
        if let Some(whole) = self.find(SINGLE_WEIGHTS)? {
            paths.insert(SINGLE_WEIGHTS.to_owned(), whole);
        } else if let Some(index) = self.find(WEIGHTS_INDEX)? {
            places = read_json::<Index>(&index)?.weight_map;
            for shard in BTreeSet::from_iter(places.values()) {
                paths.insert(shard.clone(), self.require(shard)?);
            }
        } else {
            bail!("cannot find {SINGLE_WEIGHTS} or {WEIGHTS_INDEX} of model `{}`", self.model);
        }
        Shards::open(&paths, &places)
            .with_context(|| format!("cannot read the safetensors of `{}`", self.model))
    }
}

/// A clone that was made without Git LFS has a few lines of text in place of each large file.
pub fn refuse_lfs_pointer(path: &Path) -> Result<()> {
    const POINTER: [u8; 23] = *b"version https://git-lfs";
    let mut start = [0; POINTER.len()];
    // A file that cannot be read is reported by its reader.
    _ = std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start));
    ensure!(
        start != POINTER,
        "{} is a Git LFS pointer: fetch its contents with `git lfs pull`",
        path.display()
    );
    Ok(())
}

/// A text file in UTF-8, without any byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("cannot read {}", path.display()))
}
