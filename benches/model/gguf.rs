//! Writes a Llama's weights for llama.cpp, without a tokenizer: its benchmarks need none.

use std::path::Path;

use anyhow::Result;
use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_nn::VarBuilder;

use crate::common::config::Config;

/// `weights` are in f32.
pub fn write(path: &Path, config: &Config, weights: &VarBuilder, dtype: GgmlDType) -> Result<()> {
    let number = |value: usize| Value::U32(value as u32);
    let metadata = [
        ("general.architecture", Value::String("llama".into())),
        ("tokenizer.ggml.model", Value::String("none".into())),
        ("llama.vocab_size", number(config.vocab_size)),
        ("llama.context_length", number(config.max_position_embeddings)),
        ("llama.embedding_length", number(config.hidden_size)),
        ("llama.block_count", number(config.num_hidden_layers)),
        ("llama.feed_forward_length", number(config.intermediate_size)),
        ("llama.attention.head_count", number(config.num_attention_heads)),
        ("llama.attention.head_count_kv", number(config.kv_heads())),
        ("llama.rope.dimension_count", number(config.head_dim())),
        (
            "llama.rope.freq_base",
            Value::F32(config.rope_frequencies()?[1].powf(config.head_dim() as f32 / -2.0)),
        ),
        ("llama.attention.layer_norm_rms_epsilon", Value::F32(config.rms_norm_eps as f32)),
    ];
    let in_a_layer = [
        ("attn_norm", "input_layernorm"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_output", "self_attn.o_proj"),
        ("ffn_norm", "post_attention_layernorm"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
    ];
    let once = [
        ("token_embd", "model.embed_tokens"),
        ("output_norm", "model.norm"),
        ("output", "lm_head"),
    ];
    let once = once.map(|(theirs, ours)| (theirs.to_owned(), ours.to_owned()));
    let layers = (0..config.num_hidden_layers).flat_map(|index| {
        in_a_layer.map(|(theirs, ours)| {
            (format!("blk.{index}.{theirs}"), format!("model.layers.{index}.{ours}"))
        })
    });
    let mut tensors = Vec::new();
    for (theirs, ours) in
        once.into_iter().take(3 - usize::from(config.tie_word_embeddings)).chain(layers)
    {
        let mut weight = weights.get_unchecked(&format!("{ours}.weight"))?;
        if ours.ends_with("q_proj") || ours.ends_with("k_proj") {
            // llama.cpp's RoPE is interleaved.
            let halves = weight.reshape(((), 2, config.head_dim() / 2, config.hidden_size))?;
            weight = halves.transpose(1, 2)?.reshape(weight.shape())?;
        }
        let dtype = if weight.rank() == 1 { GgmlDType::F32 } else { dtype };
        tensors.push((format!("{theirs}.weight"), QTensor::quantize(&weight, dtype)?));
    }
    let metadata: Vec<_> = metadata.iter().map(|(name, value)| (*name, value)).collect();
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    Ok(gguf_file::write(&mut std::fs::File::create(path)?, &metadata, &tensors)?)
}
