//! The program's flags, output and errors.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_decode_models::{Model, ModelOptions, open_device};
use clap::Parser;
use serde_json::{Value, json};

use crate::{Args, Report, generate};
use candle_decode_fixtures::tiny::{self, write_json};
use candle_decode_models::console::one_line;

/// Runs the program with the seed 0, unless the flags name another.
pub fn run(model: &Path, prompt: &str, flags: &str) -> Result<(Report, String)> {
    let seed = if flags.contains("--seed") { "" } else { "--seed 0" };
    run_as_given(model, prompt, &format!("{flags} {seed}"))
}

pub fn run_as_given(model: &Path, prompt: &str, flags: &str) -> Result<(Report, String)> {
    let fixed = ["generate", "--model", model.to_str().unwrap(), "--prompt", prompt];
    let args = Args::try_parse_from(fixed.into_iter().chain(flags.split_whitespace()))?;
    let mut out = Vec::new();
    let report = generate(&args, &mut out)?;
    Ok((report, String::from_utf8(out)?))
}

pub fn open(model: &Path) -> Result<Model> {
    Model::open(&ModelOptions::new(model.to_str().unwrap()))
}

/// The log-probability of the likeliest first token.
pub fn logprob(model: &Path, flags: &str) -> Result<f64> {
    let flags = format!("--max-tokens 1 --temperature 0 --logprobs {flags}");
    Ok(run(model, "hello", &flags)?.0.logprobs[0]["logprob"].as_f64().unwrap())
}

pub fn tokens(model: &Path, flags: &str) -> Result<Vec<u32>> {
    Ok(run(model, "hello", &format!("--max-tokens 12 {flags}"))?.0.tokens)
}

#[track_caller]
pub fn assert_fails(model: &Path, prompt: &str, flags: &str, cause: &str) {
    let line = one_line(&run(model, prompt, flags).err().expect("an error"));
    assert!(line.contains(cause) && !line.contains('\n'), "{line}");
}

#[test]
fn streams_whole_characters() -> Result<()> {
    let model = tiny::folder()?;
    let (report, printed) = run(model.path(), "hi", "--max-tokens 300 --temperature 5")?;
    // Every token is a byte, so these characters arrived in pieces.
    assert!(report.text.chars().any(|c| !c.is_ascii() && c != char::REPLACEMENT_CHARACTER));
    assert_eq!(printed, format!("{}\n", report.text));
    Ok(())
}

#[test]
fn json_is_one_line_with_the_documented_fields() -> Result<()> {
    let model = tiny::folder()?;
    let (report, printed) = run(model.path(), "hello", "--json --max-tokens 3 --dtype bf16")?;
    assert_eq!(printed.lines().count(), 1);
    let line: HashMap<String, Value> = serde_json::from_str(&printed)?;
    assert_eq!((line.len(), report.tokens.len(), &line["forward_passes"]), (8, 3, &json!(3)));
    assert_eq!(line["finish_reason"], "length");
    assert!(cfg!(feature = "cuda") || line["replayed_passes"] == 0);
    assert_eq!(
        [&line["prompt_tokens"], &line["tokens"], &line["text"]],
        [&json!(5), &json!(report.tokens), &json!(report.text)]
    );
    assert!(
        line["prefill_seconds"].as_f64() > Some(0.0) && line["decode_seconds"].as_f64() > Some(0.0)
    );
    Ok(())
}

#[test]
fn sampling_flags_reach_the_sampler() -> Result<()> {
    let model = tiny::folder()?;
    let tokens = |flags| tokens(model.path(), flags);
    assert_eq!(tokens("--seed 1")?, tokens("--seed 1")?);
    assert_ne!(tokens("--seed 1")?, tokens("--seed 2")?);
    assert_eq!(tokens("--top-k 1")?, tokens("--temperature 0")?);
    assert_eq!(tokens("--top-p 0")?, tokens("--temperature 0")?);
    assert_eq!(tokens("--min-p 1")?, tokens("--temperature 0")?);
    Ok(())
}

#[test]
fn penalties_biases_and_logprobs_reach_the_sampler() -> Result<()> {
    let model = tiny::folder()?;
    let biased =
        |flags| tokens(model.path(), &format!(r#"--logit-bias {{"7":100,"9":88}} {flags}"#));
    assert_eq!(biased("")?, [7; 12]);
    assert_eq!(biased("--banned-tokens 3,7")?, [9; 12]);
    assert!(biased("--frequency-penalty 2")?.contains(&9));
    assert_eq!(biased("--presence-penalty 2")?, [7; 12]);
    assert_ne!(tokens(model.path(), "--presence-penalty -2")?, tokens(model.path(), "")?);
    assert_eq!(biased("--repetition-penalty 4")?[..3], [7, 9, 7]);

    let (report, _) =
        run(model.path(), "hello", "--max-tokens 2 --temperature 0 --logprobs --top-logprobs 3")?;
    let (first, top) = (&report.logprobs[0], &report.logprobs[0]["top_logprobs"]);
    assert_eq!((report.logprobs.len(), top.as_array().map(Vec::len)), (2, Some(3)));
    assert_eq!(top[0], json!({"token": report.tokens[0], "logprob": first["logprob"]}));
    Ok(())
}

#[test]
fn the_cache_dtype_rounds_the_keys_and_follows_the_weights_by_default() -> Result<()> {
    let model = tiny::folder()?;
    let logprob = |flags: &str| logprob(model.path(), flags);
    let exact = logprob("--cache-dtype f32")?;
    assert_eq!(logprob("")?, exact);
    assert_eq!(logprob("--dtype bf16")?, logprob("--dtype bf16 --cache-dtype bf16")?);
    let error = |dtype| Ok((logprob(&format!("--cache-dtype {dtype}"))? - exact).abs());
    let errors = ["f16", "bf16", "fp8"].map(error).into_iter().collect::<Result<Vec<_>>>()?;
    assert!(0.0 < errors[0] && errors[0] < errors[1] && errors[1] < errors[2], "{errors:?}");
    assert_fails(model.path(), "a", "--cache-dtype f8", "'f8' for '--cache-dtype");
    Ok(())
}

#[test]
fn drafts_save_passes_and_change_no_token() -> Result<()> {
    let model = tiny::folder()?;
    // With three tokens to choose from, the answer soon repeats itself in several ways.
    for sampling in ["--temperature 0", "--temperature 1 --frequency-penalty 0.01"] {
        let flags = format!(r#"--max-tokens 60 --logit-bias {{"7":60,"8":60,"9":60}} {sampling}"#);
        let (plain, _) = run(model.path(), "hello", &flags)?;
        let (drafted, _) = run(model.path(), "hello", &format!("{flags} --draft lookup"))?;
        assert_eq!((&drafted.tokens, plain.forward_passes), (&plain.tokens, 60));
        assert_eq!(drafted.forward_passes + drafted.accepted, 60);
        assert!(drafted.accepted > 5 && drafted.to_string().contains("acceptance rate"));
    }
    Ok(())
}

#[test]
#[ignore = "downloads a model of 270 MB"]
fn drafts_change_no_greedy_token_of_the_real_model() -> Result<()> {
    let prompt = "a red fox runs, a red fox sleeps, a red fox runs, a red fox sleeps, a red";
    let args =
        ["generate", "--raw", "--prompt", prompt, "--temperature", "0", "--max-tokens", "16"];
    let plain = generate(&Args::parse_from(args), &mut Vec::new())?;
    let drafted = generate(
        &Args::parse_from(args.into_iter().chain(["--draft", "lookup"])),
        &mut Vec::new(),
    )?;
    assert_eq!(drafted.tokens, plain.tokens);
    assert!(drafted.forward_passes < plain.forward_passes);
    Ok(())
}

#[test]
fn the_default_device_answers_as_the_cpu_does() -> Result<()> {
    let model = tiny::folder()?;
    let device = open_device(None)?;
    assert_eq!(
        (device.is_cuda(), device.is_metal()),
        (cfg!(feature = "cuda"), cfg!(feature = "metal"))
    );
    for flags in [
        "--temperature 0",
        "--top-k 20 --top-p 0.9",
        "--temperature 0 --dtype f16",
        "--temperature 0 --cache-dtype fp8",
        r#"--draft lookup --logit-bias {"7":60,"8":60}"#,
    ] {
        assert_eq!(
            tokens(model.path(), flags)?,
            tokens(model.path(), &format!("{flags} --device cpu"))?
        );
    }
    if !cfg!(feature = "cuda") {
        assert_fails(model.path(), "a", "--device cuda", "--features cuda");
    }
    Ok(())
}

#[test]
fn stops_at_any_end_token_and_at_the_context() -> Result<()> {
    let model = tiny::folder()?;
    let path = model.path();
    assert_eq!(run(path, &"a".repeat(398), "")?.0.tokens.len(), 3);
    assert!(run(path, "a", "--max-tokens 0")?.0.tokens.is_empty());

    let free = tokens(path, "")?;
    let first_seen = |token| free.iter().position(|&t| t == token).unwrap();
    write_json(path, "generation_config.json", &json!({"eos_token_id": [999, free[6]]}))?;
    assert_eq!(tokens(path, "")?, free[..first_seen(free[6])]);
    let mut config = tiny::config();
    config["eos_token_id"] = free[2].into();
    write_json(path, "config.json", &config)?;
    assert_eq!(tokens(path, "")?, free[..first_seen(free[2])]);
    Ok(())
}

#[test]
fn applies_the_chat_template_unless_raw() -> Result<()> {
    let model = tiny::folder()?;
    let path = model.path();
    let expected = run(path, "^user:hello>", "--max-tokens 12")?.0.tokens;
    let plain = tokens(path, "")?;
    let template = "{{ bos_token }}{% for m in messages %}\n{{ m.role }}:{{ m.content.strip() }}{% endfor %}\
                    {% if add_generation_prompt %}>{% endif %}";
    write_json(
        path,
        "tokenizer_config.json",
        &json!({"bos_token": {"content": "^"}, "chat_template": template}),
    )?;
    assert_eq!(tokens(path, "")?, expected);
    assert_eq!(tokens(path, "--raw")?, plain);
    std::fs::write(path.join("chat_template.jinja"), "{{ raise_exception('no users') }}")?;
    assert_fails(path, "hello", "", "no users");
    Ok(())
}

#[test]
fn a_system_message_comes_before_the_prompt() -> Result<()> {
    let model = tiny::folder()?;
    let path = model.path();
    let expected = run(path, "system:terse;user:hello;", "--max-tokens 12")?.0.tokens;
    assert_fails(path, "hello", "--system terse", "template");
    let template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";
    std::fs::write(path.join("chat_template.jinja"), template)?;
    assert_eq!(tokens(path, "--system terse")?, expected);
    assert_fails(path, "hello", "--system terse --raw", "--raw");
    Ok(())
}

#[test]
fn loads_shards() -> Result<()> {
    let model = tiny::folder()?;
    let path = model.path();
    let expected = tokens(path, "")?;
    std::fs::remove_file(path.join("model.safetensors"))?;
    assert_fails(path, "hello", "", "model.safetensors");

    let (layers, rest): (HashMap<_, _>, _) =
        tiny::weights()?.into_iter().partition(|w| w.0.contains("layers"));
    let mut map = HashMap::new();
    for (file, shard) in [("a.safetensors", layers), ("b.safetensors", rest)] {
        candle_core::safetensors::save(&shard, path.join(file))?;
        map.extend(shard.into_keys().map(|name| (name, file)));
    }
    write_json(path, "model.safetensors.index.json", &json!({"weight_map": map}))?;
    assert_eq!(tokens(path, "")?, expected);
    std::fs::remove_file(path.join("b.safetensors"))?;
    assert_fails(path, "hello", "", "b.safetensors");
    Ok(())
}

#[test]
fn errors_name_their_cause_in_one_line() -> Result<()> {
    let model = tiny::folder()?;
    let path = model.path();
    assert_fails(path, "", "", "prompt is empty");
    assert_fails(path, &"a".repeat(401), "", "401 tokens, more than the model's context of 400");
    assert_fails(path, "a", "--temperature -1", "temperature");
    assert_fails(&path.join("nowhere"), "a", "", "nowhere");
    for (field, value, cause) in [
        ("model_type", json!("gpt2"), "gpt2"),
        ("attention_bias", json!(true), "q_proj.bias is missing"),
        ("quantization_config", json!({"quant_method": "fp8"}), "quantization_config"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("rope_scaling", json!({"type": "yarn"}), "yarn"),
        ("num_key_value_heads", json!(0), "num_key_value_heads"),
        ("num_hidden_layers", json!(3), "model.layers.2"),
    ] {
        let mut config = tiny::config();
        config[field] = value;
        write_json(path, "config.json", &config)?;
        assert_fails(path, "a", "", cause);
    }
    for file in ["tokenizer.json", "config.json"] {
        std::fs::remove_file(path.join(file))?;
        assert_fails(path, "a", "", file);
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn on_cuda_bf16_runs_on_tensor_cores_and_agrees_with_the_cpu() -> Result<()> {
    use super::driver::{assert_attends_with, launched};

    let model = tiny::folder_with_heads_of_64()?;
    let prompt: String = (0..300).map(|at| char::from(b'a' + (at * at % 26) as u8)).collect();
    // The bias fixes the answer, so that a near tie cannot part the two. It leaves the logprobs alone.
    let flags = r#"--dtype bf16 --max-tokens 30 --top-logprobs 1 --logit-bias {"7":100}"#;
    let on = |device| run(model.path(), &prompt, &format!("{flags} --device {device}"));
    let ((report, _), kernels) = launched(|| on("cuda"))?;
    tiny::assert_logprobs_agree(&report.logprobs, &on("cpu")?.0.logprobs);
    // A GPU takes this prompt in one step, so each of the two layers prefills once.
    let prefills =
        |kernels: &Vec<String>| kernels.iter().filter(|name| name.contains("_wide_")).count();
    assert!(kernels.as_ref().is_none_or(|kernels| prefills(kernels) == 2));
    assert_attends_with(
        kernels,
        &["tensor_attention_narrow_BF16_64", "tensor_attention_wide_BF16_64"],
    );
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn on_cuda_graphs_replay_nearly_every_step_and_change_no_bit() -> Result<()> {
    for (model, dtype) in [(tiny::folder()?, "f32"), (tiny::folder_with_heads_of_64()?, "bf16")] {
        let answer = |more: &str| -> Result<Value> {
            let flags = format!(
                "--json --device cuda --dtype {dtype} --max-tokens 81 --top-logprobs 2 {more}"
            );
            Ok(serde_json::from_str(&run(model.path(), "hello", &flags)?.1)?)
        };
        let (replayed, eager) = (answer("")?, answer("--no-graphs")?);
        assert_eq!(replayed["logprobs"].as_array().map(Vec::len), Some(81));
        assert_eq!(replayed["logprobs"], eager["logprobs"]);
        // Of 80 decode steps, one captures the graph and one checks it.
        assert_eq!([&replayed["replayed_passes"], &eager["replayed_passes"]], [78, 0]);
    }
    Ok(())
}
