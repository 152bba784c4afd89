//! Models in GGUF files: one that llama.cpp made, and others that are written here.

use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use candle_core::quantized::gguf_file::Value::{self, F32, I32, U32};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor};
use candle_decode::kv_cache::Capacity;
use candle_nn::VarBuilder;
use serde_json::json;
use tempfile::TempDir;

use super::program::{assert_fails, run, tokens};
use crate::common::chat::read_tokenizer;
use crate::common::config::Config;
use crate::common::decoder::Decoder;
use crate::common::files::{DEFAULT_MODEL, ModelFiles, read_json};
use crate::common::gguf::dequantized::Dequantized;
use crate::common::gguf::writing::Contents;
use crate::common::gguf::{Gguf, GgufWeights};
use crate::common::stream::TextStream;
use crate::common::tiny::{self, assert_close};

const PARTS: [&str; 2] = ["tiny-00001-of-00002.gguf", "tiny-00002-of-00002.gguf"];

/// `make.py` there says how these were made.
fn made_by_llama_cpp(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/gguf").join(name)
}

fn text(text: &str) -> Value {
    Value::String(text.into())
}

fn set(contents: &mut Contents, key: &str, value: Value) {
    contents.metadata.insert(key.into(), value);
}

/// Adds a byte-level `tokenizer.json` as the converter does.
fn add_tokenizer(contents: &mut Contents, path: &Path, pre: &str) -> Result<()> {
    let tokenizer = read_tokenizer(path)?;
    let tokens = (0..).map_while(|id| tokenizer.id_to_token(id));
    let kind = |token: String| {
        I32(if tokenizer.get_added_vocabulary().is_special_token(&token) { 3 } else { 1 })
    };
    let json: serde_json::Value = read_json(path)?;
    let merges = json["model"]["merges"].as_array().into_iter().flatten();
    let merges = merges.map(|merge| text(merge.as_str().unwrap()));
    set(contents, "tokenizer.ggml.model", text("gpt2"));
    set(contents, "tokenizer.ggml.pre", text(pre));
    set(
        contents,
        "tokenizer.ggml.tokens",
        Value::Array(tokens.clone().map(Value::String).collect()),
    );
    set(contents, "tokenizer.ggml.token_type", Value::Array(tokens.map(kind).collect()));
    set(contents, "tokenizer.ggml.merges", Value::Array(merges.collect()));
    Ok(())
}

/// The tiny model's folder, and in it the same model as a GGUF file, after `change`.
fn tiny_file(format: GgmlDType, change: impl FnOnce(&mut Contents)) -> Result<(TempDir, PathBuf)> {
    let folder = tiny::folder()?;
    let weights = VarBuilder::from_tensors(tiny::weights()?, DType::F32, &Device::Cpu);
    let mut contents = Contents::converted(&Config::parse(tiny::config())?, &weights, format)?;
    add_tokenizer(&mut contents, &folder.path().join("tokenizer.json"), "smollm")?;
    change(&mut contents);
    let path = folder.path().join("model.gguf");
    contents.write(&path)?;
    Ok((folder, path))
}

/// Q4_K_M in two parts, with SentencePiece, Llama 3's RoPE scaling, and a tied, quantized embedding.
#[test]
fn a_file_from_llama_cpp_gives_the_ids_and_logprobs_of_the_original_libraries() -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Expected {
        texts: Vec<String>,
        ids: Vec<Vec<u32>>,
        logprobs: Vec<f32>,
    }
    let expected: Expected = read_json(&made_by_llama_cpp("expected.json"))?;
    let file = Gguf::open(&made_by_llama_cpp(PARTS[0]))?;
    let config = file.config()?;
    let chat = file.chat(&config, None)?;
    for (text, ids) in expected.texts.iter().zip(&expected.ids) {
        assert_eq!(&chat.encode(text, true)?, ids);
        assert_eq!(&chat.tokenizer.decode(ids, true).map_err(Error::msg)?, text);
    }
    assert_eq!(chat.encode("hello", false)?, chat.encode("[user] hello", true)?);
    assert_eq!(chat.end_tokens, [2]);

    let device = &Device::Cpu;
    let logprobs = |model: Decoder| -> Result<Tensor> {
        let mut cache = model.new_cache(Capacity::tokens(128))?;
        let sequence = cache.add_sequence()?;
        let logits = model.feed(&mut cache, sequence, &expected.ids[0])?.squeeze(0)?;
        Ok(candle_nn::ops::log_softmax(&logits, 0)?)
    };
    let exact = logprobs(Decoder::load(&config, &Dequantized(&file))?)?;
    // The expected figures have three decimals.
    assert_close(&exact, &Tensor::new(&expected.logprobs[..], device)?, 1e-3)?;
    let weights = GgufWeights { file: &file, dtype: DType::F32, device };
    let error = (logprobs(Decoder::load(&config, &weights)?)? - &exact)?;
    // Five products in a row each round their activations by about 0.5%, and attention magnifies that.
    let spread = |values: &Tensor| values.var(0)?.sqrt()?.to_scalar::<f32>();
    assert!(spread(&error)? < 0.025 * spread(&exact)?, "{}", spread(&error)? / spread(&exact)?);

    let answer = |part| tokens(&made_by_llama_cpp(part), "--device cpu");
    assert_eq!(answer(PARTS[0])?, answer(PARTS[1])?);
    Ok(())
}

#[test]
fn an_invalid_byte_after_a_valid_one_does_not_end_the_stream() -> Result<()> {
    let tokenizer = Gguf::open(&made_by_llama_cpp(PARTS[0]))?.tokenizer(448)?;
    let names = ["▁a", "<0x0A>", "<s>", "<0xF0>", "▁b", "<0xC3>", "<0xA9>", "▁a"];
    let mut stream = TextStream::new(&tokenizer, None);
    let mut text = String::new();
    for name in names {
        text.extend(stream.push(tokenizer.token_to_id(name).unwrap())?);
    }
    assert_eq!(text, "a\u{fffd}\u{fffd} bé a");
    Ok(())
}

#[test]
fn an_answer_keeps_the_space_between_it_and_its_prompt() -> Result<()> {
    let model = made_by_llama_cpp(PARTS[0]);
    let word = Gguf::open(&model)?.tokenizer(448)?.token_to_id("▁a").unwrap();
    let flags = format!(r#"--raw --device cpu --max-tokens 2 --logit-bias {{"{word}":100}}"#);
    for prompt in ["the", "🦙", "the</s>"] {
        let (report, printed) = run(&model, prompt, &flags)?;
        assert_eq!((&report.text[..], &printed[..]), (" a a", " a a\n"));
    }
    Ok(())
}

#[test]
fn a_stop_string_of_byte_tokens_ends_the_answer_at_once() -> Result<()> {
    let model = made_by_llama_cpp(PARTS[0]);
    let byte = Gguf::open(&model)?.tokenizer(448)?.token_to_id("<0x7E>").unwrap();
    let flags = format!(r#"--raw --device cpu --stop ~~ --logit-bias {{"{byte}":100}}"#);
    let (report, printed) = run(&model, "a", &flags)?;
    assert_eq!((&report.tokens[..], &printed[..]), (&[byte; 2][..], "\n"));
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn on_cuda_a_quantized_file_runs_eagerly_and_agrees_with_the_cpu() -> Result<()> {
    candle_core::quantized::cuda::set_force_dmmv(crate::common::driver::is_stand_in());
    let flags = r#"--max-tokens 5 --logprobs --logit-bias {"300":100}"#;
    let on = |device| {
        run(&made_by_llama_cpp(PARTS[0]), "a", &format!("{flags} --raw --device {device}"))
    };
    let (found, _) = on("cuda --dtype f16")?;
    assert_eq!((found.logprobs.len(), found.replayed_passes), (5, 0));
    for (found, expected) in found.logprobs.iter().zip(on("cpu")?.0.logprobs) {
        let error = found["logprob"].as_f64().unwrap() - expected["logprob"].as_f64().unwrap();
        assert!(error.abs() < 0.1, "{found} for {expected}");
    }
    Ok(())
}

#[test]
fn files_of_floats_answer_as_their_safetensors_do() -> Result<()> {
    for (format, flags) in [(GgmlDType::F32, ""), (GgmlDType::F16, "--dtype f16")] {
        // `--dtype` rounds the norms of a folder too, which a converted file keeps in F32.
        let (folder, file) = tiny_file(format, |file| {
            for tensor in file.tensors.values_mut() {
                let values = tensor.dequantize(&Device::Cpu).unwrap();
                *tensor = QTensor::quantize(&values, format).unwrap();
            }
        })?;
        assert_eq!(tokens(&file, flags)?, tokens(folder.path(), flags)?);
    }
    Ok(())
}

#[test]
fn rounding_activations_moves_the_logprobs_of_bf16_weights_a_little() -> Result<()> {
    let (folder, file) = tiny_file(GgmlDType::BF16, |_| ())?;
    for model in [folder.path(), &file] {
        let logprob = |more: &str| -> Result<f64> {
            let flags = format!(
                r#"--device cpu --dtype bf16 --max-tokens 1 --logprobs --logit-bias {{"7":100}} {more}"#
            );
            Ok(run(model, "hello", &flags)?.0.logprobs[0]["logprob"].as_f64().unwrap())
        };
        let moved = (logprob("--round-activations")? - logprob("")?).abs();
        assert!(moved > 0.0 && moved < 0.05, "{moved}");
    }
    Ok(())
}

#[test]
fn templates_end_tokens_and_scaling_come_from_the_file() -> Result<()> {
    let answer = |change: &dyn Fn(&mut Contents)| tokens(&tiny_file(GgmlDType::F32, change)?.1, "");
    let plain = answer(&|_| ())?;
    for key in ["eos", "eot"].map(|name| format!("tokenizer.ggml.{name}_token_id")) {
        assert_eq!(answer(&|file| set(file, &key, U32(plain[1])))?, plain[..1]);
    }
    let template = text("<{{ messages[0].content }}>");
    assert_eq!(
        answer(&|file| set(file, "tokenizer.chat_template", template.clone()))?,
        run(tiny::folder()?.path(), "<hello>", "--max-tokens 12")?.0.tokens
    );

    let linear = answer(&|file| {
        set(file, "llama.rope.scaling.type", text("linear"));
        set(file, "llama.rope.scaling.factor", F32(8.0));
    })?;
    let by_factors = answer(&|file| {
        let factors =
            QTensor::quantize(&Tensor::full(8f32, 4, &Device::Cpu).unwrap(), GgmlDType::F32);
        file.tensors.insert("rope_freqs.weight".into(), factors.unwrap());
    })?;
    assert!(linear == by_factors && linear != plain);
    // Tables for this context would take 137 GB.
    assert_eq!(answer(&|file| set(file, "llama.context_length", U32(u32::MAX)))?, plain);
    Ok(())
}

#[test]
fn each_family_of_bpe_cuts_text_in_its_own_way() -> Result<()> {
    let pieces = |pre: &str, input: &str| -> Result<Vec<String>> {
        let (_folder, path) = tiny_file(GgmlDType::F32, |file| {
            let tokens = [
                "<s>", "1", "2", "3", "4", "12", "123", "1234", ".", "a", ".a", "aa", "Ã", "©",
                "e", "Ì", "ģ",
            ];
            let kinds = (0..tokens.len()).map(|id| I32(if id == 0 { 3 } else { 1 }));
            set(file, "tokenizer.ggml.pre", text(pre));
            set(file, "tokenizer.ggml.bos_token_id", U32(0));
            set(file, "tokenizer.ggml.tokens", Value::Array(tokens.map(text).into()));
            set(file, "tokenizer.ggml.token_type", Value::Array(kinds.collect()));
            set(
                file,
                "tokenizer.ggml.merges",
                Value::Array(["1 2", "12 3", "123 4", ". a"].map(text).into()),
            );
        })?;
        let encoding = Gguf::open(&path)?.tokenizer(17)?.encode(input, true).map_err(Error::msg)?;
        Ok(encoding.get_tokens().to_vec())
    };
    // Digits, a letter after punctuation, a word that no merge makes, and a combining accent.
    let input = "1234.a<s>aa1e\u{301}";
    assert_eq!(pieces("llama-bpe", input)?.join(" "), "<s> 123 4 .a <s> aa 1 e Ì ģ");
    assert_eq!(pieces("tekken", input)?.join(" "), "<s> 1 2 3 4 .a <s> aa 1 e Ì ģ");
    assert_eq!(pieces("qwen2", input)?.join(" "), "1 2 3 4 .a <s> a a 1 Ã ©");
    assert_eq!(pieces("smollm", input)?.join(" "), "1 2 3 4 . a <s> a a 1 e Ì ģ");
    Ok(())
}

#[test]
fn sentence_piece_follows_the_scores_spaces_and_end_tokens_of_its_file() -> Result<()> {
    let tokens = ["<s>", "<|im_end|>", "bc", "ab", "▁", "a", "b", "c"];
    let chat = |scores: [f32; 8], scheme: Option<&str>| {
        let (_folder, path) = tiny_file(GgmlDType::F32, |file| {
            // The end token is marked as an ordinary one, as some exports do.
            let kinds = [3, 1, 1, 1, 1, 1, 1, 1];
            set(file, "tokenizer.ggml.model", text("llama"));
            set(file, "tokenizer.ggml.bos_token_id", U32(0));
            set(file, "tokenizer.ggml.tokens", Value::Array(tokens.map(text).into()));
            set(file, "tokenizer.ggml.token_type", Value::Array(kinds.map(I32).into()));
            set(file, "tokenizer.ggml.scores", Value::Array(scores.map(F32).into()));
            if let Some(scheme) = scheme {
                set(file, "tokenizer.ggml.metaspace.prepend_scheme", text(scheme));
            }
        })?;
        let file = Gguf::open(&path)?;
        file.chat(&file.config()?, Some(file.tokenizer(tokens.len())?))
    };
    let pieces = |scores, scheme, input| -> Result<String> {
        let ids = chat(scores, scheme)?.encode(input, true)?;
        Ok(ids.iter().map(|&id| tokens[id as usize]).collect::<Vec<_>>().join(" "))
    };
    let scores = [0., 0., -2., -1., -3., -3., -3., -3.];
    assert_eq!(pieces(scores, None, "abc")?, "<s> ▁ ab c");
    assert_eq!(pieces([-1000.; 8], None, "abc")?, "<s> ▁ a bc");
    for (scheme, expected) in [
        (None, "<s> ▁ a <s> ▁ ▁ b <s> ▁ c"),
        (Some("always"), "<s> ▁ a <s> ▁ b <s> ▁ c"),
        (Some("first"), "<s> ▁ a <s> ▁ b <s> c"),
        (Some("never"), "<s> a <s> ▁ b <s> c"),
    ] {
        assert_eq!(pieces(scores, scheme, "a<s> b<s>c")?, expected);
    }
    assert_eq!(chat(scores, None)?.end_tokens, [1]);
    Ok(())
}

#[test]
fn another_tokenizer_is_refused_by_name_unless_it_is_supplied() -> Result<()> {
    for (key, name) in [("tokenizer.ggml.model", "rwkv"), ("tokenizer.ggml.pre", "falcon")] {
        let (folder, file) = tiny_file(GgmlDType::F32, |file| set(file, key, text(name)))?;
        assert_fails(&file, "a", "", name);
        assert_fails(&file, "a", "", "--tokenizer");
        let expected = tokens(folder.path(), "")?;
        let moved = folder.path().join("other.json");
        std::fs::rename(folder.path().join("tokenizer.json"), &moved)?;
        let flag = format!("--tokenizer {}", moved.display());
        assert_eq!([tokens(&file, &flag)?, tokens(folder.path(), &flag)?], [&expected[..]; 2]);
        assert_fails(&file, "a", "--tokenizer nowhere.json", "nowhere.json");
    }
    Ok(())
}

#[test]
fn settings_that_are_unknown_or_contradictory_are_named() -> Result<()> {
    for (key, value, cause) in [
        ("general.architecture", text("mamba"), "\"mamba\""),
        ("general.alignment", U32(0), "general.alignment is 0"),
        ("general.alignment", I32(0), "general.alignment has type 5"),
        ("general.alignment", Value::U8(0), "general.alignment has type 0"),
        ("llama.expert_count", U32(8), "experts"),
        ("llama.block_count", U32(u32::MAX), "blk.2.attn_norm.weight is missing"),
        ("llama.block_count", U32(1), "blk.1.attn_k.weight has no place"),
        ("llama.block_count", I32(-1), "llama.block_count is I32(-1)"),
        ("llama.embedding_length", Value::U64(1 << 60), "llama.rope.dimension_count"),
        ("llama.feed_forward_length", U32(41), "ffn_gate.weight has shape [40, 48]"),
        ("llama.attention.head_count", U32(0), "llama.rope.dimension_count is 8"),
        ("llama.attention.head_count_kv", U32(3), "attn_k.weight has shape [16, 48]"),
        ("llama.vocab_size", U32(u32::MAX), "token_embd.weight has shape [256, 48]"),
        ("llama.rope.freq_base", F32(f32::NAN), "llama.rope.freq_base is NaN"),
        ("llama.rope.scaling.type", text("yarn"), "\"yarn\""),
        ("tokenizer.ggml.eos_token_id", U32(256), "eos_token_id is 256"),
        ("tokenizer.ggml.token_type", Value::Array(vec![I32(1)]), "1 entries for 256 tokens"),
        ("tokenizer.ggml.merges", Value::Array(vec![text("ab")]), "merge \"ab\""),
        ("tokenizer.ggml.merges", Value::Array(vec![text("a b")]), "tokenizer.ggml.merges"),
        ("tokenizer.ggml.merges", Value::Array(vec![text("Ġ Ġ")]), "merge \"Ġ Ġ\""),
    ] {
        assert_fails(&tiny_file(GgmlDType::F32, |file| set(file, key, value))?.1, "a", "", cause);
    }
    Ok(())
}

#[test]
fn damaged_files_and_missing_parts_are_named() -> Result<()> {
    let (folder, file) = tiny_file(GgmlDType::F32, |_| ())?;
    let whole = std::fs::read(&file)?;
    let name = b"output_norm.weight";
    // The name is followed by the rank, one dimension, the format and the offset.
    let info = whole.windows(name.len()).position(|at| at == name).unwrap() + name.len();
    let patched =
        |at: usize, bytes: &[u8]| [&whole[..at], bytes, &whole[at + bytes.len()..]].concat();
    for (bytes, cause) in [
        (Vec::new(), "no GGUF file"),
        (json!({"a": 1}).to_string().into(), "no GGUF file: it begins with"),
        (whole[..300].into(), "header is cut short"),
        (whole[..whole.len() - 100].into(), "cut short: it has"),
        (patched(4, &[9]), "version"),
        (patched(8, &[0xff; 8]), "tensor_count"),
        (patched(info + 4, &[0xff; 8]), "impossible"),
        (patched(info + 12, &[2]), "[48], which is impossible in Q4_0"),
        (patched(info + 12, &[23]), "23 (IQ4_XS)"),
        (patched(info + 16, &[0; 8]), "overlaps"),
    ] {
        std::fs::write(&file, bytes)?;
        assert_fails(&file, "a", "", cause);
    }

    let first = folder.path().join(PARTS[0]);
    assert_fails(&first, "a", "", PARTS[0]);
    std::fs::copy(made_by_llama_cpp(PARTS[0]), &first)?;
    assert_fails(&first, "a", "", PARTS[1]);
    std::fs::copy(&first, folder.path().join(PARTS[1]))?;
    assert_fails(&first, "a", "", "split.tensors.count");
    std::fs::rename(&first, &file)?;
    assert_fails(&file, "a", "", "-00001-of-00002.gguf");
    Ok(())
}

#[test]
#[ignore = "downloads a model of 270 MB"]
fn the_real_model_in_f32_gives_the_ids_and_tokens_of_its_own_files() -> Result<()> {
    let files = ModelFiles::new(DEFAULT_MODEL)?;
    let config = Config::load(&files)?;
    let weights = files.weights(DType::F32, &Device::Cpu)?;
    let mut contents = Contents::converted(&config, &weights, GgmlDType::F32)?;
    let original = files.require("tokenizer.json")?;
    add_tokenizer(&mut contents, &original, "smollm")?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.gguf");
    contents.write(&path)?;

    let text =
        concat!(include_str!("../../../../README.md"), "<|im_end|> 12345 naïve 🦙\r\n\t  it's");
    let tokenizers = [Gguf::open(&path)?.tokenizer(config.vocab_size)?, read_tokenizer(&original)?];
    let [found, expected] = tokenizers.map(|tokenizer| tokenizer.encode(text, true).unwrap());
    assert_eq!(found.get_ids(), expected.get_ids());
    let flags = "--raw --temperature 0";
    assert_eq!(tokens(&path, flags)?, tokens(Path::new(DEFAULT_MODEL), flags)?);
    Ok(())
}
