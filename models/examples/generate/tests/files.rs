//! Weights as transformers may have saved them, and files that are not what they seem.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::safetensors::save;
use candle_core::{DType, Tensor};
use serde_json::json;

use super::program::{assert_fails, logprob, tokens};
use candle_decode_fixtures::tiny::{self, write_json};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn answer(path: &Path, is_tied: bool, weights: &HashMap<String, Tensor>) -> Result<Vec<u32>> {
    let mut config = tiny::config();
    config["tie_word_embeddings"] = is_tied.into();
    write_json(path, "config.json", &config)?;
    save(weights, path.join("model.safetensors"))?;
    tokens(path, "")
}

#[test]
fn tied_weights_load_however_they_were_saved() -> Result<()> {
    let model = tiny::folder()?;
    let path = model.path();
    let mut weights = tiny::weights()?;
    let separate = answer(path, false, &weights)?;
    assert_eq!(answer(path, true, &weights)?, separate);

    weights.insert(HEAD.into(), weights[EMBEDDING].clone());
    let tied = answer(path, false, &weights)?;
    assert_ne!(tied, separate);
    assert_eq!(answer(path, true, &weights)?, tied);
    for left_out in [EMBEDDING, HEAD] {
        let mut weights = weights.clone();
        weights.remove(left_out);
        assert_eq!(answer(path, true, &weights)?, tied);
        assert!(answer(path, false, &weights).is_err());
    }
    let of_base_model = weights.iter().filter_map(|(name, weight)| {
        Some((name.strip_prefix("model.")?.to_owned(), weight.clone()))
    });
    assert_eq!(answer(path, true, &of_base_model.collect())?, tied);
    Ok(())
}

#[test]
fn the_index_decides_between_two_copies_of_a_tensor() -> Result<()> {
    for (current, stale) in [("a.safetensors", "b.safetensors"), ("b.safetensors", "a.safetensors")]
    {
        let model = tiny::folder()?;
        let path = model.path();
        let expected = tokens(path, "")?;
        std::fs::rename(path.join("model.safetensors"), path.join(current))?;
        let mut weights = tiny::weights()?;
        let mut index: HashMap<_, _> = weights.keys().map(|name| (name.clone(), current)).collect();
        index.insert(EMBEDDING.into(), stale);
        weights.insert(HEAD.into(), weights[HEAD].neg()?);
        save(&weights, path.join(stale))?;
        write_json(path, "model.safetensors.index.json", &json!({"weight_map": index}))?;
        assert_eq!(tokens(path, "")?, expected);
    }
    Ok(())
}

#[test]
fn integer_weights_are_refused() -> Result<()> {
    let model = tiny::folder()?;
    let mut weights = tiny::weights()?;
    weights.insert(HEAD.into(), weights[HEAD].to_dtype(DType::U8)?);
    save(&weights, model.path().join("model.safetensors"))?;
    assert_fails(model.path(), "a", "", "lm_head.weight is in U8");
    Ok(())
}

#[test]
fn git_lfs_pointers_are_named() -> Result<()> {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
    for name in ["model.safetensors", "tokenizer.json", "model.gguf"] {
        let model = tiny::folder()?;
        let file = model.path().join(name);
        std::fs::write(&file, pointer)?;
        let path = if name == "model.gguf" { &file } else { model.path() };
        assert_fails(path, "a", "", &format!("{name} is a Git LFS pointer"));
    }
    Ok(())
}

#[test]
fn a_tensor_without_a_place_is_refused_by_name_unless_it_is_harmless() -> Result<()> {
    let model = tiny::folder()?;
    let expected = tokens(model.path(), "")?;
    for (name, is_harmless) in [
        ("model.layers.0.self_attn.q_proj.bias", false),
        ("model.layers.1.self_attn.q_norm.weight", false),
        ("model.layers.2.input_layernorm.weight", false),
        ("lm_head.bias", false),
        ("score.weight", false),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", true),
        ("vision_tower.patch.weight", true),
        ("model.multi_modal_projector.weight", true),
    ] {
        let mut weights = tiny::weights()?;
        weights.insert(name.into(), weights["model.norm.weight"].clone());
        save(&weights, model.path().join("model.safetensors"))?;
        match is_harmless {
            true => assert_eq!(tokens(model.path(), "")?, expected),
            false => assert_fails(model.path(), "a", "", &format!("{name} has no place")),
        }
    }
    Ok(())
}

#[test]
fn without_a_dtype_the_weights_keep_their_own() -> Result<()> {
    let model = tiny::folder()?;
    let path = model.path();
    for (dtype, name) in [(DType::BF16, "bf16"), (DType::F16, "f16")] {
        let mut weights = tiny::weights()?;
        for weight in weights.values_mut() {
            *weight = weight.to_dtype(dtype)?;
        }
        save(&weights, path.join("model.safetensors"))?;
        assert_eq!(logprob(path, "")?, logprob(path, &format!("--dtype {name}"))?);
        assert_ne!(logprob(path, "")?, logprob(path, "--dtype f32")?);

        // Only f32 holds a mixture as it is stored.
        weights.insert(HEAD.into(), tiny::weights()?[HEAD].clone());
        save(&weights, path.join("model.safetensors"))?;
        assert_eq!(logprob(path, "")?, logprob(path, "--dtype f32")?);
    }
    Ok(())
}
