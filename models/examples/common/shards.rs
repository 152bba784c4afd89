//! Safetensors files as a source of weights.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Error, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::console::warn;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// The prefixes under which transformers may have saved a text model, and the usual ones. The first
/// two are those of models with a vision tower, and the others those of a model without its head.
const PREFIXES: [(&str, &str); 5] = [
    ("language_model.", ""),
    ("model.language_model.", "model."),
    ("embed_tokens.", "model.embed_tokens."),
    ("layers.", "model.layers."),
    ("norm.", "model.norm."),
];

/// Where each tensor is, by its usual name. A file that stayed mapped would double the memory that
/// loading takes, so each is mapped only while a tensor is copied from it.
pub struct Shards(HashMap<String, Stored>);

#[derive(Clone)]
struct Stored {
    path: PathBuf,
    name: String,
}

fn map(path: &Path) -> Result<MmapedSafetensors> {
    // SAFETY: this program never writes the file, and unmaps it once a tensor is copied. Like every
    // candle program, it trusts that no other process changes it meanwhile.
    unsafe { MmapedSafetensors::new(path) }
}

fn usual_name(name: &str) -> String {
    let renamed = PREFIXES
        .iter()
        .find_map(|(saved, usual)| Some(format!("{usual}{}", name.strip_prefix(saved)?)));
    renamed.unwrap_or(name.to_owned())
}

impl Shards {
    /// `paths` has the path of each shard, and `index` the shard of each tensor that it lists.
    pub fn open(
        paths: &BTreeMap<String, PathBuf>,
        index: &HashMap<String, String>,
    ) -> Result<Self> {
        let mut tensors = HashMap::new();
        for (shard, path) in paths {
            for (name, _) in map(path)?.tensors() {
                // A shard can hold a stale copy of a tensor that the index puts elsewhere.
                if index.get(&name).is_none_or(|listed| listed == shard) {
                    tensors.insert(usual_name(&name), Stored { path: path.clone(), name });
                }
            }
        }
        Ok(Self(tensors))
    }

    /// Ties the head to the embedding, of which either may be the one that was saved. If the files
    /// have both and they differ, transformers keeps both. This then does too, and returns false.
    pub fn tie(&mut self) -> Result<bool> {
        let Some(head) = self.0.get(HEAD).cloned() else { return Ok(true) };
        let Some(embedding) = self.0.get(EMBEDDING) else {
            self.0.insert(EMBEDDING.into(), head);
            return Ok(true);
        };
        let embedding_file = map(&embedding.path)?;
        let head_file = map(&head.path)?;
        let are_equal = embedding_file.get(&embedding.name)? == head_file.get(&head.name)?;
        if !are_equal {
            warn(format_args!(
                "config.json ties {HEAD} to the embedding, but the stored one differs, and is used"
            ));
        }
        Ok(are_equal)
    }

    pub fn into_weights(self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self), dtype, device.clone())
    }

    fn stored(&self, name: &str) -> Result<&Stored> {
        self.0.get(name).ok_or_else(|| Error::CannotFindTensor { path: name.to_owned() })
    }
}

impl SimpleBackend for Shards {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let Stored { path, name } = self.stored(name)?;
        let file = map(path)?;
        // candle would convert quantized integers or FP8 to floats without their scales.
        let stored = DType::try_from(file.get(name)?.dtype())?;
        if !matches!(stored, DType::F64 | DType::F32 | DType::F16 | DType::BF16) {
            candle_core::bail!(
                "{name} is in {stored:?}, which is not implemented: only unquantized floats are"
            );
        }
        SimpleBackend::get(&file, shape, name, init, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let Stored { path, name } = self.stored(name)?;
        map(path)?.get_unchecked(name, dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}
