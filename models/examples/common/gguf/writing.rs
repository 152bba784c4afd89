//! Writes a Llama as a GGUF file, for tests and benchmarks.
#![allow(dead_code, reason = "not every program that includes this writes a file")]

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_nn::VarBuilder;

use super::super::config::Config;
use super::model::{shapes, tensor_name};

#[derive(Default)]
pub struct Contents {
    pub metadata: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, QTensor>,
}

impl Contents {
    /// A model with plain RoPE and no tokenizer. `weight` gets transformers' name and a shape.
    pub fn new(
        config: &Config,
        mut weight: impl FnMut(&str, &[usize]) -> Result<QTensor>,
    ) -> Result<Self> {
        let number = |value: usize| Value::U32(value as u32);
        let metadata = [
            ("general.architecture", Value::String("llama".into())),
            ("tokenizer.ggml.model", Value::String("none".into())),
            ("llama.vocab_size", number(config.vocab_size)),
            ("llama.context_length", number(config.context)),
            ("llama.embedding_length", number(config.hidden_size)),
            ("llama.block_count", number(config.layers())),
            ("llama.feed_forward_length", number(config.intermediate_size)),
            ("llama.attention.head_count", number(config.num_attention_heads)),
            ("llama.attention.head_count_kv", number(config.kv_heads)),
            ("llama.rope.dimension_count", number(config.head_dim)),
            ("llama.rope.freq_base", Value::F32(config.rope.theta)),
            ("llama.attention.layer_norm_rms_epsilon", Value::F32(config.rms_norm_eps as f32)),
        ];
        let tensors = shapes(config)
            .map(|(name, dims)| Ok((tensor_name(config.family, &name), weight(&name, &dims)?)));
        Ok(Self {
            metadata: metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            tensors: tensors.collect::<Result<_>>()?,
        })
    }

    /// The model with these `weights`, which are in f32, and its matrices in `format`.
    pub fn converted(config: &Config, weights: &VarBuilder, format: GgmlDType) -> Result<Self> {
        Self::new(config, |name, dims| {
            let mut weight = weights.get(dims, name)?;
            if name.ends_with("q_proj.weight") || name.ends_with("k_proj.weight") {
                // llama.cpp's RoPE is interleaved.
                let halves = weight.reshape(((), 2, config.head_dim / 2, config.hidden_size))?;
                weight = halves.transpose(1, 2)?.reshape(dims)?;
            }
            Ok(QTensor::quantize(&weight, if dims.len() == 1 { GgmlDType::F32 } else { format })?)
        })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let metadata: Vec<_> = self.metadata.iter().map(|(key, value)| (&key[..], value)).collect();
        let tensors: Vec<_> =
            self.tensors.iter().map(|(name, tensor)| (&name[..], tensor)).collect();
        Ok(gguf_file::write(&mut std::fs::File::create(path)?, &metadata, &tensors)?)
    }
}
