//! Weights as transformers may have saved them, and files that are not what they seem.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::safetensors::save;
use candle_core::{DType, Tensor};
use serde_json::json;

use super::program::{assert_fails, tokens};
use crate::common::tiny::{self, write_json};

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
