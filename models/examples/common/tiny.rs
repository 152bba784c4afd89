//! A tiny Llama with seeded random weights and one token per byte.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

const VOCABULARY: usize = 256;

pub fn config() -> Value {
    json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY,
        "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2,
        "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 400,
        "rms_norm_eps": 1e-5, "rope_theta": 500.0, "tie_word_embeddings": false,
    })
}

pub fn weights() -> Result<HashMap<String, Tensor>> {
    weights_of(48, 16)
}

/// `kv` is the width of all key heads together.
fn weights_of(hidden: usize, kv: usize) -> Result<HashMap<String, Tensor>> {
    let mut shapes = vec![
        ("model.embed_tokens".to_owned(), vec![VOCABULARY, hidden]),
        ("lm_head".to_owned(), vec![VOCABULARY, hidden]),
        ("model.norm".to_owned(), vec![hidden]),
    ];
    let layer: [(&str, &[usize]); 9] = [
        ("input_layernorm", &[hidden]),
        ("post_attention_layernorm", &[hidden]),
        ("self_attn.q_proj", &[hidden, hidden]),
        ("self_attn.k_proj", &[kv, hidden]),
        ("self_attn.v_proj", &[kv, hidden]),
        ("self_attn.o_proj", &[hidden, hidden]),
        ("mlp.gate_proj", &[40, hidden]),
        ("mlp.up_proj", &[40, hidden]),
        ("mlp.down_proj", &[hidden, 40]),
    ];
    for index in 0..2 {
        shapes.extend(
            layer.map(|(name, dims)| (format!("model.layers.{index}.{name}"), dims.to_vec())),
        );
    }
    random_weights(shapes)
}

/// A `weight` under each name.
pub fn random_weights(shapes: Vec<(String, Vec<usize>)>) -> Result<HashMap<String, Tensor>> {
    let mut rng = StdRng::seed_from_u64(5);
    let tensors = shapes.into_iter().map(|(name, dims)| {
        let centre = if dims.len() == 1 { 1.0 } else { 0.0 };
        let values = (0..dims.iter().product()).map(|_| centre + rng.random_range(-0.3f32..0.3));
        Ok((format!("{name}.weight"), Tensor::from_vec(values.collect(), dims, &Device::Cpu)?))
    });
    tensors.collect()
}

#[allow(dead_code, reason = "the tests of `batch` compare no logits")]
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f32) -> Result<()> {
    let errors = (found.to_dtype(DType::F32)? - expected)?.flatten_all()?.to_vec1::<f32>()?;
    assert_eq!(errors.iter().find(|error| !(0.0..=tolerance).contains(&error.abs())), None);
    Ok(())
}

pub fn write_json(folder: &Path, name: &str, value: &Value) -> Result<()> {
    Ok(std::fs::write(folder.join(name), value.to_string())?)
}

/// A model folder, with the weights in one file.
pub fn folder() -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    let mut alphabet: Vec<char> = ByteLevel::alphabet().into_iter().collect();
    alphabet.sort_unstable();
    let vocabulary: HashMap<char, usize> = alphabet.into_iter().zip(0..).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let tokenizer = json!({
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "pre_tokenizer": bytes, "decoder": bytes,
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    });
    write_json(folder.path(), "tokenizer.json", &tokenizer)?;
    write_json(folder.path(), "config.json", &config())?;
    candle_core::safetensors::save(&weights()?, folder.path().join("model.safetensors"))?;
    Ok(folder)
}

/// [`folder`] with two query heads and one key head of 64, which tensor cores serve.
#[cfg(feature = "cuda")]
pub fn folder_with_heads_of_64() -> Result<tempfile::TempDir> {
    let (folder, mut config) = (folder()?, config());
    config["hidden_size"] = 128.into();
    config["num_attention_heads"] = 2.into();
    config["num_key_value_heads"] = 1.into();
    write_json(folder.path(), "config.json", &config)?;
    // Wider layers need smaller weights to keep their outputs as large.
    let scaled = weights_of(128, 64)?.into_iter().map(|(name, weight)| {
        let scale = if weight.rank() == 2 { 0.5 } else { 1.0 };
        Ok((name, (weight * scale)?))
    });
    let weights: HashMap<_, _> = scaled.collect::<Result<_>>()?;
    candle_core::safetensors::save(&weights, folder.path().join("model.safetensors"))?;
    Ok(folder)
}

/// Two answers' `logprobs` have the same tokens, and differ by no more than rounding to bf16 explains.
#[cfg(feature = "cuda")]
#[track_caller]
pub fn assert_logprobs_agree(found: &[Value], expected: &[Value]) {
    assert!(found.len() == expected.len() && !found.is_empty());
    for (found, expected) in found.iter().zip(expected) {
        assert_eq!(found["token"], expected["token"]);
        for field in ["/logprob", "/top_logprobs/0/logprob"] {
            let number = |entry: &Value| entry.pointer(field).and_then(Value::as_f64).unwrap();
            // Logits reach 4, where bf16 has steps of 2⁻⁵.
            assert!(
                (number(found) - number(expected)).abs() <= 2f64.powi(-5),
                "{found} for {expected}"
            );
        }
    }
}
