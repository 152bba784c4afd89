//! Our Llama gives the logits of candle-transformers'.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_decode::kv_cache::Capacity;
use candle_nn::VarBuilder;
use candle_transformers::models::llama as stock;
use clap::Parser;
use serde_json::{Value, json};

use super::tiny;
use crate::common::files::{DEFAULT_MODEL, ModelFiles, read_json};
use crate::{Args, Chat, Config, Llama, generate};

fn load_stock(config: Value, vb: VarBuilder) -> Result<(stock::Llama, stock::Cache)> {
    let config = serde_json::from_value::<stock::LlamaConfig>(config)?.into_config(false);
    let cache = stock::Cache::new(true, vb.dtype(), &config, vb.device())?;
    Ok((stock::Llama::load(vb, &config)?, cache))
}

fn tiny_weights(dtype: DType) -> Result<VarBuilder<'static>> {
    Ok(VarBuilder::from_tensors(tiny::weights()?, dtype, &Device::Cpu))
}

fn stock_logits(config: &Value, tokens: &[u32]) -> Result<Tensor> {
    let (model, mut cache) = load_stock(config.clone(), tiny_weights(DType::F32)?)?;
    Ok(model.forward(&Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?, 0, &mut cache)?)
}

fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f32) -> Result<()> {
    let errors = (found.to_dtype(DType::F32)? - expected)?.flatten_all()?.to_vec1::<f32>()?;
    assert_eq!(errors.iter().find(|error| !(0.0..=tolerance).contains(&error.abs())), None);
    Ok(())
}

fn tokens(count: u32) -> Vec<u32> {
    (0..count).map(|i| (i * i + 7 * i + count) % 256).collect()
}

#[test]
fn whole_in_chunks_and_token_by_token() -> Result<()> {
    let (mut tied, mut scaled) = (tiny::config(), tiny::config());
    tied["tie_word_embeddings"] = true.into();
    // Of the four frequencies, one stays, one is blended and two are slowed.
    scaled["rope_scaling"] = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    });
    let tokens = tokens(300);
    for config in [tiny::config(), tied, scaled] {
        let expected = stock_logits(&config, &tokens)?;
        let model = Llama::load(&Config::parse(config)?, &tiny_weights(DType::F32)?)?;
        let mut cache = model.new_cache(Capacity::dense(1, 300))?;
        let sequence = cache.add_sequence()?;
        assert_close(
            &model.forward(&tokens, &mut cache.begin_step(&[(sequence, 300)])?)?,
            &expected,
            1e-4,
        )?;
        for chunk in [300, 33, 1] {
            cache.reset(sequence)?;
            let logits = tokens.chunks(chunk).map(|chunk| model.feed(&mut cache, sequence, chunk));
            assert_close(logits.collect::<Result<Vec<_>, _>>()?.last().unwrap(), &expected, 1e-4)?;
        }
    }
    Ok(())
}

#[test]
fn prefill_and_decode_share_a_step_in_every_dtype() -> Result<()> {
    let (first, second) = (tokens(9), tokens(5));
    let expected =
        [stock_logits(&tiny::config(), &first)?, stock_logits(&tiny::config(), &second)?];
    for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::F16, 0.03), (DType::BF16, 0.25)] {
        let model = Llama::load(&Config::parse(tiny::config())?, &tiny_weights(dtype)?)?;
        let mut cache = model.new_cache(Capacity::dense(2, 9))?;
        let (decoding, prefilling) = (cache.add_sequence()?, cache.add_sequence()?);
        model.feed(&mut cache, decoding, &first[..8])?;
        let mut step = cache.begin_step(&[(decoding, 1), (prefilling, 5)])?;
        let logits = model.forward(&[&first[8..], &second].concat(), &mut step)?;
        assert_close(&logits, &Tensor::cat(&expected, 0)?, tolerance)?;
    }
    Ok(())
}

#[test]
#[ignore = "downloads a model of 270 MB"]
fn the_real_model_gives_candle_transformers_greedy_tokens() -> Result<()> {
    let question = "Explain in detail why the sky is blue.";
    let args = ["generate", "--prompt", question, "--temperature", "0", "--max-tokens", "24"];
    let report = generate(&Args::parse_from(args), &mut Vec::new())?;

    let files = ModelFiles::new(DEFAULT_MODEL)?;
    let chat = Chat::load(&files, &Config::load(&files)?)?;
    let mut tokens = chat.encode(question, false)?;
    let templated = chat.tokenizer.decode(&tokens, false).unwrap();
    assert!(
        templated
            .ends_with(&format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"))
    );

    let config = read_json(&files.require("config.json")?)?;
    let (model, mut cache) = load_stock(config, files.weights(DType::F32, &Device::Cpu)?)?;
    let mut fed = 0;
    for _ in 0..24 {
        let logits = model.forward(
            &Tensor::new(&tokens[fed..], &Device::Cpu)?.unsqueeze(0)?,
            fed,
            &mut cache,
        )?;
        fed = tokens.len();
        tokens.push(logits.squeeze(0)?.argmax(0)?.to_scalar()?);
    }
    assert_eq!(report.tokens, tokens[report.prompt_tokens..]);
    Ok(())
}
