//! The program on a tiny model in a folder.

#[cfg(feature = "cuda")]
#[path = "../../../../tests/suite/support/driver.rs"]
mod driver;
mod fields;
mod serving;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use clap::Parser;
use serde_json::{Value, json};

use crate::{Args, Summary, serve};
use candle_decode_fixtures::tiny;

fn run(model: &Path, file: impl AsRef<[u8]>, flags: &str) -> Result<(Summary, Vec<Value>)> {
    let (requests, mut out) = (model.join("requests.jsonl"), Vec::new());
    std::fs::write(&requests, file)?;
    let fixed =
        ["batch", "--model", model.to_str().unwrap(), "--requests", requests.to_str().unwrap()];
    let summary =
        serve(&Args::try_parse_from(fixed.into_iter().chain(flags.split_whitespace()))?, &mut out)?;
    Ok((
        summary,
        String::from_utf8(out)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?,
    ))
}

fn by_id(results: impl IntoIterator<Item = Value>) -> BTreeMap<u64, Value> {
    results.into_iter().map(|result| (result["id"].as_u64().unwrap(), result)).collect()
}

#[test]
fn a_quantized_file_answers_alike_alone_and_in_a_batch() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let requests = folder.path().join("requests.jsonl");
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/gguf/tiny-00001-of-00002.gguf");
    let answers = |lines: &[String]| -> Result<Vec<Value>> {
        std::fs::write(&requests, lines.join("\n"))?;
        let args = [
            "batch",
            "--device",
            "cpu",
            "--model",
            model,
            "--requests",
            requests.to_str().unwrap(),
        ];
        let mut out = Vec::new();
        serve(&Args::try_parse_from(args)?, &mut out)?;
        Ok(String::from_utf8(out)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
    };
    let lines = [1, 9, 4].map(|id| {
        json!({"id": id, "prompt": "the work ".repeat(id), "max_tokens": 6, "logprobs": true, "seed": 0})
            .to_string()
    });
    let alone = lines.chunks(1).map(answers).collect::<Result<Vec<_>>>()?.concat();
    assert_eq!(alone[0]["logprobs"].as_array().map(Vec::len), Some(6));
    assert_eq!(by_id(answers(&lines)?), by_id(alone));
    Ok(())
}

#[test]
fn a_request_gives_the_same_tokens_alone_in_a_batch_and_after_preemption() -> Result<()> {
    let model = tiny::folder()?;
    let lines = [30, 300, 5, 61, 140, 1, 33, 270].into_iter().enumerate().map(|(id, length)| {
        let prompt: String = (0..length).map(|at| char::from(b'a' + ((at * at + id) % 26) as u8)).collect();
        let temperature = if id % 4 == 3 { 0.9 } else { 0.0 };
        json!({"id": id, "prompt": prompt, "max_tokens": 70 - 5 * id, "temperature": temperature, "seed": id}).to_string()
    });
    let lines: Vec<_> = lines.collect();
    let alone = lines.iter().map(|line| Ok(run(model.path(), line, "")?.1.remove(0)));
    let alone = by_id(alone.collect::<Result<Vec<_>>>()?);
    assert_eq!(
        (alone[&0]["tokens"].as_array().unwrap().len(), &alone[&0]["finish_reason"]),
        (70, &json!("length"))
    );

    let (roomy, together) = run(model.path(), lines.join("\n"), "")?;
    assert_eq!(by_id(together), alone);
    assert!(roomy.totals.preemptions == 0 && roomy.totals.steps < 80);
    let (tight, preempted) = run(model.path(), lines.join("\n"), "--cache-tokens 384")?;
    assert_eq!(by_id(preempted), alone);
    assert!(tight.totals.preemptions > 0 && tight.totals.fed_tokens > roomy.totals.fed_tokens);
    Ok(())
}

#[test]
fn an_fp8_cache_answers_alike_alone_and_in_a_batch() -> Result<()> {
    let model = tiny::folder()?;
    let lines = [3, 40].map(|id| {
        json!({"id": id, "prompt": "ab".repeat(id), "max_tokens": 6, "logprobs": true, "seed": 0}).to_string()
    });
    let answers = |file: &str, flags| run(model.path(), file, flags).map(|(_, answers)| answers);
    let fp8 = "--device cpu --cache-dtype fp8";
    let alone = by_id([answers(&lines[0], fp8)?, answers(&lines[1], fp8)?].concat());
    assert_eq!(by_id(answers(&lines.join("\n"), fp8)?), alone);
    assert_ne!(by_id(answers(&lines.join("\n"), "--device cpu")?), alone);
    Ok(())
}

#[test]
fn bad_lines_fail_alone_and_name_their_line_and_field() -> Result<()> {
    let model = tiny::folder()?;
    let too_long = format!(r#"{{"id": 1, "prompt": "{}"}}"#, "a".repeat(65));
    let bad: [(&[u8], &str); 13] = [
        (b"{\"id\": 1,", "JSON"),
        (b"[1]", "JSON object"),
        (b"{\"id\": 1, \"prompt\": \"\xff\"}", "JSON"),
        (br#"{"prompt": "a"}"#, "`id`"),
        (br#"{"id": 1}"#, "`prompt`"),
        (br#"{"id": 1, "prompt": 7}"#, "`prompt`"),
        (br#"{"id": 1, "prompt": ""}"#, "`prompt`"),
        (br#"{"id": 1, "prompt": "a", "top_k": -2}"#, "`top_k`"),
        (br#"{"id": 1, "prompt": "a", "min_p": 2}"#, "`min_p`"),
        (br#"{"id": 1, "prompt": "a", "temprature": 1}"#, "`temprature`"),
        (br#"{"id": 1, "prompt": "a", "top_logprobs": 1000}"#, "`top_logprobs`"),
        (br#"{"id": 1, "prompt": "ab", "max_tokens": 64}"#, "`max_tokens`"),
        (too_long.as_bytes(), "`prompt` has 65 tokens"),
    ];
    let mut file = "\u{feff}{\"id\": \"full\", \"prompt\": \"a\", \"max_tokens\": 64}\r\n \r\n"
        .as_bytes()
        .to_vec();
    bad.iter().for_each(|(line, _)| file.extend([line, &b"\r\n"[..]].concat()));
    file.extend(br#"{"id": "none", "prompt": "a", "max_tokens": 0, "seed": null}"#);
    file.extend(b"\n{\"id\": \"default\", \"prompt\": \"abc\"}\n\n");

    let (summary, results) = run(model.path(), file, "--cache-tokens 64")?;
    assert_eq!((summary.answered, summary.failed), (3, bad.len()));
    for ((result, (_, cause)), line) in results.iter().zip(bad).zip(3..) {
        let error = result["error"].as_str().unwrap();
        assert!(error.starts_with(&format!("line {line}: ")) && error.contains(cause), "{error}");
    }
    let lengths = results[bad.len()..]
        .iter()
        .map(|result| (result["id"].as_str(), result["tokens"].as_array().map(Vec::len)));
    assert!(lengths.eq(
        [("none", 0), ("full", 64), ("default", 62)].map(|(id, tokens)| (Some(id), Some(tokens)))
    ));
    Ok(())
}

#[test]
fn numbers_and_names_are_taken_as_other_servers_take_them() -> Result<()> {
    let model = tiny::folder()?;
    let tokens = |fields: &str| -> Result<Value> {
        let line =
            format!(r#"{{"id": 1, "prompt": "hello", "temperature": 5, "seed": 0, {fields}}}"#);
        Ok(run(model.path(), line, "")?.1[0]["tokens"].clone())
    };
    let plain = tokens(r#""max_tokens": 20"#)?;
    assert_eq!(plain.as_array().map(Vec::len), Some(20));
    for fields in [
        r#""max_tokens": 20.0, "top_k": -1, "seed": 0.0, "n": 1.0"#,
        r#""max_completion_tokens": 20"#,
        r#""max_completion_tokens": 20, "max_tokens": 3"#,
    ] {
        assert_eq!(tokens(fields)?, plain);
    }
    let seeded = |seed: &str| tokens(&format!(r#""max_tokens": 20, "seed": {seed}"#));
    assert_eq!(seeded("-2")?, seeded("18446744073709551614")?);
    assert_ne!(seeded("-1")?, seeded("-1")?);
    assert!(tokens(r#""max_tokens": 2.5"#)?.is_null());
    Ok(())
}

#[test]
fn vast_requests_fail_alone_whatever_the_context() -> Result<()> {
    let model = tiny::folder()?;
    let mut config = tiny::config();
    config["max_position_embeddings"] = i32::MAX.into();
    tiny::write_json(model.path(), "config.json", &config)?;
    let lines = [
        json!({"id": 0, "prompt": "a".repeat(17 << 20)}),
        json!({"id": 1, "prompt": "a", "max_tokens": 2_000_000_000}),
        json!({"id": 2, "prompt": "a", "max_tokens": 2}),
    ];
    let results =
        by_id(run(model.path(), lines.map(|line| line.to_string()).join("\n"), "--device cpu")?.1);
    for (id, cause) in [(0, "17825792 bytes"), (1, "`max_tokens` need a cache")] {
        assert!(results[&id]["error"].as_str().is_some_and(|error| error.contains(cause)));
    }
    assert_eq!(results[&2]["tokens"].as_array().map(Vec::len), Some(2));
    Ok(())
}

#[test]
fn an_end_token_stops_a_request() -> Result<()> {
    let (model, line) =
        (tiny::folder()?, r#"{"id": 1, "prompt": "hello", "max_tokens": 9, "seed": 0}"#);
    let free = run(model.path(), line, "")?.1.remove(0);
    tiny::write_json(
        model.path(),
        "generation_config.json",
        &json!({"eos_token_id": free["tokens"][1]}),
    )?;
    let stopped = run(model.path(), line, "")?.1.remove(0);
    assert_eq!(
        (&stopped["tokens"], &stopped["finish_reason"]),
        (&json!([free["tokens"][0]]), &json!("stop"))
    );
    assert!(run(model.path(), "\n", "")?.1.is_empty());
    Ok(())
}

#[test]
fn each_request_has_its_own_settings() -> Result<()> {
    let model = tiny::folder()?;
    let lines = [
        json!({"logit_bias": {"7": 100}, "logprobs": true}),
        json!({"logit_bias": {"7": 100, "9": 50}, "repetition_penalty": 4, "logprobs": true, "top_logprobs": 2}),
        json!({"logit_bias": {"7": 100, "9": 50}, "banned_tokens": [7], "logprobs": 3}),
        json!({"logprobs": "many"}),
    ];
    let lines = lines.into_iter().enumerate().map(|(id, mut line)| {
        (line["id"], line["prompt"], line["max_tokens"]) = (id.into(), "hello".into(), 2.into());
        line.to_string() + "\n"
    });
    let results = by_id(run(model.path(), lines.collect::<String>(), "")?.1);
    for (id, tokens, alternatives) in [(0, [7, 7], 0), (1, [7, 9], 2), (2, [9, 9], 3)] {
        let last = &results[&id]["logprobs"][1];
        assert_eq!((&results[&id]["tokens"], &last["token"]), (&json!(tokens), &json!(tokens[1])));
        assert_eq!(last["top_logprobs"].as_array().map(Vec::len), Some(alternatives));
    }
    assert!(results[&3]["error"].as_str().is_some_and(|error| error.contains("`logprobs`")));
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn on_cuda_bf16_runs_on_tensor_cores_and_agrees_with_the_cpu() -> Result<()> {
    use driver::{assert_attends_with, launched};

    let model = tiny::folder_with_heads_of_64()?;
    let lines = [30, 150, 5, 61, 1].into_iter().enumerate().map(|(id, length)| {
        let prompt: String = (0..length).map(|at| char::from(b'a' + ((at * at + id) % 26) as u8)).collect();
        // The bias fixes the answer, so that a near tie cannot part the two. It leaves the logprobs alone.
        let bias = json!({id.to_string(): 100});
        json!({"id": id, "prompt": prompt, "max_tokens": 20 - 3 * id, "top_logprobs": 1, "logit_bias": bias})
    });
    let file = Vec::from_iter(lines.map(|line| line.to_string())).join("\n");
    // The last requests wait for room, and so join running ones in mixed steps.
    let on = |device| {
        run(model.path(), &file, &format!("--dtype bf16 --cache-tokens 288 --device {device}"))
    };
    let ((_, found), kernels) = launched(|| on("cuda"))?;
    assert_attends_with(
        kernels,
        &["tensor_attention_narrow_BF16_64", "tensor_attention_wide_BF16_64"],
    );
    let (found, expected) = (by_id(found), by_id(on("cpu")?.1));
    for id in 0..5 {
        let [found, expected] =
            [&found, &expected].map(|all| all[&id]["logprobs"].as_array().unwrap());
        tiny::assert_logprobs_agree(found, expected);
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn on_cuda_graphs_replay_most_steps_and_change_no_bit() -> Result<()> {
    let lines = [(9, 80), (40, 25), (5, 50), (30, 60), (3, 30)].into_iter().enumerate();
    let lines = lines.map(|(id, (length, max_tokens))| {
        json!({"id": id, "prompt": "a".repeat(length), "max_tokens": max_tokens, "seed": id, "top_logprobs": 2})
    });
    let file = Vec::from_iter(lines.map(|line| line.to_string())).join("\n");
    for (model, dtype) in [(tiny::folder()?, "f32"), (tiny::folder_with_heads_of_64()?, "bf16")] {
        // In a cache this small, requests wait and are preempted.
        let flags = format!("--device cuda --dtype {dtype} --cache-tokens 192");
        let (summary, replayed) = run(model.path(), &file, &flags)?;
        let (without, eager) = run(model.path(), &file, &format!("{flags} --no-graphs"))?;
        assert_eq!((by_id(replayed), summary.answered), (by_id(eager), 5));
        assert!(summary.totals.preemptions > 0 && without.replayed_steps == 0);
        assert!(summary.replayed_steps > summary.totals.steps * 4 / 5, "{summary}");
    }
    Ok(())
}
