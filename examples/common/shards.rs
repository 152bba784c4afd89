//! Safetensors files as a source of weights.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Error, Result, Shape, Tensor};
use candle_nn::Init;
use candle_nn::var_builder::SimpleBackend;

/// The file of each tensor. One that stayed mapped would double the memory that loading takes.
pub struct Shards(HashMap<String, PathBuf>);

fn map(path: &Path) -> Result<MmapedSafetensors> {
    // SAFETY: this program never writes the file, and unmaps it once a tensor is copied. Like every
    // candle program, it trusts that no other process changes it meanwhile.
    unsafe { MmapedSafetensors::new(path) }
}

impl Shards {
    pub fn open(paths: Vec<PathBuf>) -> Result<Self> {
        let mut files = HashMap::new();
        for path in paths {
            files.extend(map(&path)?.tensors().into_iter().map(|(name, _)| (name, path.clone())));
        }
        Ok(Self(files))
    }

    fn file_of(&self, name: &str) -> Result<MmapedSafetensors> {
        map(self.0.get(name).ok_or_else(|| Error::CannotFindTensor { path: name.to_owned() })?)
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
        SimpleBackend::get(&self.file_of(name)?, shape, name, init, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.file_of(name)?.get_unchecked(name, dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}
