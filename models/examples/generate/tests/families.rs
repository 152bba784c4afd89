//! Each family gives transformers' log-probabilities. `tests/families/make.py` makes the models.

use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use candle_core::{DType, Device};
use candle_decode::kv_cache::Capacity;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::program::{assert_fails, run};
use crate::common::config::Config;
use crate::common::decoder::Decoder;
use crate::common::files::{ModelFiles, read_json};
use crate::common::gguf::Gguf;
use crate::common::tiny::write_json;

const FAMILIES: [&str; 6] = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3"];

pub fn made(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/families").join(name)
}

/// A copy of a model's folder, with the tokenizer of its family's GGUF file and a changed config.
fn folder(name: &str, change: impl FnOnce(&mut Value)) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    std::fs::copy(made(name).join("model.safetensors"), folder.path().join("model.safetensors"))?;
    let mut config = read_json(&made(name).join("config.json"))?;
    change(&mut config);
    write_json(folder.path(), "config.json", &config)?;
    let file = Gguf::open(&made(name.trim_end_matches("-vision")).join("model.gguf"))?;
    let tokenizer = file.tokenizer(file.config()?.vocab_size)?;
    tokenizer.save(folder.path().join("tokenizer.json"), false).map_err(Error::msg)?;
    Ok(folder)
}

/// The program's greedy answer has the likeliest tokens of the model `name` in its `form`.
fn assert_agrees(model: &Path, name: &str, form: &str, device: &str) -> Result<()> {
    let expected: Value = read_json(&made("expected.json"))?;
    let steps: Vec<Vec<(u32, f64)>> =
        serde_json::from_value(expected["models"][name][form].clone())?;
    let flags = format!(
        "--raw --temperature 0 --banned-tokens 2 --max-tokens 4 --top-logprobs 4 --device {device}"
    );
    let (report, _) = run(model, expected["prompt"].as_str().unwrap(), &flags)?;
    assert!(report.prompt_tokens > 48 && report.logprobs.len() == steps.len());
    for (found, expected) in report.logprobs.iter().zip(steps) {
        for (rank, (token, logprob)) in expected.into_iter().enumerate() {
            let found = &found["top_logprobs"][rank];
            let is_close = (found["logprob"].as_f64().unwrap() - logprob).abs() < 1e-4;
            assert!(
                found["token"] == token && is_close,
                "{name} {form}: {found} for {token}, {logprob}"
            );
        }
    }
    Ok(())
}

#[test]
fn every_family_from_safetensors() -> Result<()> {
    for name in FAMILIES.into_iter().chain(["gemma3-vision"]) {
        assert_agrees(folder(name, |_| ())?.path(), name, "folder", "cpu")?;
    }
    Ok(())
}

#[test]
fn every_family_from_gguf() -> Result<()> {
    FAMILIES
        .into_iter()
        .try_for_each(|name| assert_agrees(&made(name).join("model.gguf"), name, "gguf", "cpu"))
}

#[cfg(feature = "cuda")]
#[test]
fn on_cuda_the_families_with_more_operators_agree_too() -> Result<()> {
    for name in ["qwen2", "gemma2", "gemma3-vision"] {
        assert_agrees(folder(name, |_| ())?.path(), name, "folder", "cuda")?;
    }
    Ok(())
}

#[test]
fn configs_as_transformers_4_wrote_them() -> Result<()> {
    let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 64});
    let linear = json!({"rope_type": "linear", "factor": 4});
    for (name, fields) in [
        ("llama", json!({"rope_theta": 300, "rope_scaling": linear})),
        ("qwen2", json!({"rope_theta": 50, "rope_scaling": yarn})),
        ("gemma2", json!({"rope_scaling": null})),
        ("gemma3", json!({"rope_theta": 300, "rope_local_base_freq": 20, "rope_scaling": linear})),
    ] {
        let model = folder(name, |config| {
            let config = config.as_object_mut().unwrap();
            for newer in
                ["rope_parameters", "layer_types", "rms_norm_eps", "max_position_embeddings"]
            {
                config.remove(newer);
            }
            config.extend(fields.as_object().unwrap().clone());
        })?;
        assert_agrees(model.path(), name, "folder", "cpu")?;
    }
    let beside_empty_scaling = folder("llama", |config| config["rope_scaling"] = json!({}))?;
    assert_agrees(beside_empty_scaling.path(), "llama", "folder", "cpu")
}

#[test]
fn a_gemma_3_file_without_a_rope_base_gets_the_familys() -> Result<()> {
    let key = b"gemma3.rope.freq_base\x06";
    let mut bytes = std::fs::read(made("gemma3/model.gguf"))?;
    let start = bytes.windows(key.len()).position(|window| window == key).unwrap();
    bytes[start] = b'x';
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.gguf");
    std::fs::write(&path, bytes)?;
    assert_eq!(Gguf::open(&path)?.config()?.rope.theta, 1e6);
    Ok(())
}

#[test]
fn yarn_extends_the_context() -> Result<()> {
    let model = folder("qwen2", |config| config["max_position_embeddings"] = 32.into())?;
    assert_agrees(model.path(), "qwen2", "folder", "cpu")?;
    assert_fails(model.path(), &"q".repeat(260), "--raw", "context of 256");
    Ok(())
}

#[test]
fn windowed_layers_give_their_pages_back() -> Result<()> {
    let used_tokens = |name| -> Result<usize> {
        let files = ModelFiles::new(made(name).to_str().unwrap())?;
        let model =
            Decoder::load(&Config::load(&files)?, &files.weights(DType::F32, &Device::Cpu)?)?;
        let mut cache = model.new_cache(Capacity::tokens(256))?;
        let sequence = cache.add_sequence()?;
        model.feed(&mut cache, sequence, &[5; 128])?;
        Ok(cache.used_tokens())
    };
    assert_eq!([used_tokens("llama")?, used_tokens("mistral")?], [128, 32]);
    Ok(())
}

#[test]
fn settings_that_we_lack_or_that_are_wrong_are_named() -> Result<()> {
    for (name, field, value, cause) in [
        ("llama", "rope_theta", json!("500"), "rope_theta: invalid type"),
        ("llama", "rope_parameters", json!({"rope_theta": "500"}), "rope_theta: invalid type"),
        (
            "llama",
            "rope_parameters",
            json!({"partial_rotary_factor": 0.5}),
            "partial_rotary_factor",
        ),
        ("llama", "rope_scaling", json!({"type": "dynamic", "factor": 2}), "\"dynamic\""),
        ("llama", "rope_scaling", json!({"type": "linear", "factor": 0}), "factor is 0"),
        ("llama", "head_dim", json!(1_000_000_000_000u64), "head_dim is 1000000000000"),
        ("llama", "num_hidden_layers", json!(1_000_000_000_000u64), "num_hidden_layers"),
        ("llama", "hidden_size", json!([16]), "hidden_size: invalid type"),
        ("llama", "eos_token_id", json!("</s>"), "eos_token_id"),
        ("mistral", "sliding_window", json!(0), "sliding_window"),
        ("qwen3", "attention_bias", json!(true), "attention_bias"),
        ("qwen3", "model_type", json!("qwen3_moe"), "qwen3_moe"),
        ("gemma2", "hidden_activation", json!("gelu"), "hidden_activation"),
        ("gemma2", "layer_types", json!(["full_attention"]), "1 entries for 2 layers"),
        ("gemma2", "layer_types", json!(["chunked_attention"]), "chunked_attention"),
        ("gemma3", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gemma3-vision", "quantization_config", json!({"bits": 4}), "quantization_config"),
    ] {
        assert_fails(folder(name, |config| config[field] = value)?.path(), "a", "", cause);
    }
    Ok(())
}
