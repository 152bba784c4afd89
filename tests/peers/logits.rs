//! Our Llama gives the logits of candle-transformers'.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_decode::DraftTree;
use candle_decode::kv_cache::{Capacity, Draft, KvCache};
use candle_decode_fixtures::{assert_close, cpu_cache, feed, read_json, tiny};
use candle_decode_models::{
    Checkpoint, Config, DEFAULT_MODEL, Decoder, DeviceName, Engine, Model, ModelOptions, Prompt,
    Settings,
};
use candle_nn::VarBuilder;
use candle_transformers::models::llama as stock;
use serde_json::{Value, json};

fn load_stock(config: Value, vb: VarBuilder) -> Result<(stock::Llama, stock::Cache)> {
    let config = serde_json::from_value::<stock::LlamaConfig>(config)?.into_config(false);
    let cache = stock::Cache::new(true, vb.dtype(), &config, vb.device())?;
    Ok((stock::Llama::load(vb, &config)?, cache))
}

fn tiny_weights(dtype: DType) -> Result<VarBuilder<'static>> {
    Ok(VarBuilder::from_tensors(tiny::weights()?, dtype, &Device::Cpu))
}

fn load_ours(config: &Value, dtype: DType, capacity: Capacity) -> Result<(Decoder, KvCache)> {
    let config = Config::parse(config)?;
    Ok((Decoder::new(&config, &tiny_weights(dtype)?)?, cpu_cache(&config, dtype, capacity)?))
}

fn ids(tokens: &[u32]) -> Result<Tensor> {
    Ok(Tensor::new(tokens, &Device::Cpu)?)
}

fn stock_logits(config: &Value, tokens: &[u32]) -> Result<Tensor> {
    let (model, mut cache) = load_stock(config.clone(), tiny_weights(DType::F32)?)?;
    Ok(model.forward(&Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?, 0, &mut cache)?)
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
        let (model, mut cache) = load_ours(&config, DType::F32, Capacity::tokens(300))?;
        let sequence = cache.add_sequence()?;
        assert_close(
            &model.forward(&ids(&tokens)?, &mut cache.begin_step(&[(sequence, 300)])?)?,
            &expected,
            1e-4,
        )?;
        for chunk in [300, 33, 1] {
            cache.truncate(sequence, 0)?;
            let logits =
                tokens.chunks(chunk).map(|chunk| feed(&model, &mut cache, sequence, chunk));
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
        let (model, mut cache) = load_ours(&tiny::config(), dtype, Capacity::dense(2, 9))?;
        let (decoding, prefilling) = (cache.add_sequence()?, cache.add_sequence()?);
        feed(&model, &mut cache, decoding, &first[..8])?;
        let mut step = cache.begin_step(&[(decoding, 1), (prefilling, 5)])?;
        let logits = model.forward(&ids(&[&first[8..], &second].concat())?, &mut step)?;
        assert_close(&logits, &Tensor::cat(&expected, 0)?, tolerance)?;
    }
    Ok(())
}

#[test]
fn logits_have_the_same_bits_alone_in_a_batch_and_in_any_chunks() -> Result<()> {
    let (prompt, other) = (tokens(70), tokens(33));
    for dtype in [DType::F32, DType::BF16] {
        let (model, mut cache) = load_ours(&tiny::config(), dtype, Capacity::tokens(512))?;
        let [alone, decoded, batched, beside] = [(); 4].map(|()| cache.add_sequence().unwrap());
        let expected = feed(&model, &mut cache, alone, &prompt)?.to_vec2::<f32>()?;
        let one_by_one = prompt.chunks(1).map(|token| feed(&model, &mut cache, decoded, token));
        assert_eq!(one_by_one.last().unwrap()?.to_vec2::<f32>()?, expected);
        feed(&model, &mut cache, batched, &prompt[..61])?;
        let mut step = cache.begin_step(&[(beside, 33), (batched, 9)])?;
        let logits = model.forward(&ids(&[&other, &prompt[61..]].concat())?, &mut step)?;
        assert_eq!(logits.to_vec2::<f32>()?[1], expected[0]);
    }
    Ok(())
}

#[test]
fn a_tree_and_its_compaction_give_the_logits_of_plain_decoding() -> Result<()> {
    let (config, prompt) = (tiny::config(), tokens(30));
    let (model, mut cache) = load_ours(&config, DType::F32, Capacity::tokens(128))?;
    let sequence = cache.add_sequence()?;
    feed(&model, &mut cache, sequence, &prompt)?;
    // The root is 1, and the path 1 3 5 7 crosses into a new page.
    let tree = DraftTree::new([None, None, Some(0), Some(1), Some(1), Some(3)])?;
    let mut step = cache.begin_draft_step(&[(sequence, 7, &tree)])?;
    let logits =
        model.forward(&ids(&[1, 2, 3, 4, 5, 6, 7])?, &mut step)?.index_select(&ids(&[3, 6])?, 0)?;
    step.commit()?;
    let plain = |path: &[u32]| stock_logits(&config, &[&prompt, path].concat());
    assert_close(&logits, &Tensor::cat(&[plain(&[1, 2, 4])?, plain(&[1, 3, 5, 7])?], 0)?, 1e-4)?;
    cache.keep_accepted(&[(sequence, Draft { length: 37, drafted: 6, accepted: &[1, 3, 5] })])?;
    assert_close(&feed(&model, &mut cache, sequence, &[8])?, &plain(&[1, 3, 5, 7, 8])?, 1e-4)
}

#[test]
#[ignore = "downloads a model of 270 MB"]
fn the_real_model_gives_candle_transformers_greedy_tokens() -> Result<()> {
    let question = "Explain in detail why the sky is blue.";
    let mut options = ModelOptions::new(DEFAULT_MODEL);
    options.dtype = Some(DType::F32);
    options.device = Some(DeviceName::Cpu);
    let ours = Model::open(&options)?;
    let prompt = Prompt::User(question.into());
    let mut tokens = ours.encode(&prompt)?;
    let templated = ours.tokenizer().decode(&tokens, false).unwrap();
    assert!(
        templated
            .ends_with(&format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"))
    );

    let mut engine = Engine::new(&ours, ours.new_cache(128)?)?;
    let greedy: Settings = serde_json::from_value(json!({"temperature": 0, "max_tokens": 24}))?;
    engine.submit(&ours.job(&prompt, &greedy)?)?;
    let mut found = tokens.clone();
    while !engine.is_idle() {
        found.extend(
            engine.step()?.iter().flat_map(|output| &output.samples).map(|sample| sample.token()),
        );
    }

    let files = Checkpoint::open(DEFAULT_MODEL)?;
    let weights = std::fs::read(files.file("model.safetensors")?)?;
    let weights = VarBuilder::from_buffered_safetensors(weights, DType::F32, &Device::Cpu)?;
    let (model, mut cache) = load_stock(read_json(&files.file("config.json")?)?, weights)?;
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
    assert_eq!(found, tokens);
    Ok(())
}
