//! What holds when the user gives no setting.

use anyhow::Result;
use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Value::{Array, F32, I32};
use candle_decode_fixtures::tiny::{self, write_json};
use serde_json::{Value, json};

use super::gguf::{text, tiny_file};
use super::program::{assert_fails, run, run_as_given, tokens};

/// Greedy decoding then draws the first of these tokens that is allowed.
const RANKED: &str = r#"--temperature 0 --logit-bias {"7":100,"8":80,"9":60}"#;

fn tokens_with(generation_config: &Value, flags: &str) -> Result<Vec<u32>> {
    let model = tiny::folder()?;
    write_json(model.path(), "generation_config.json", generation_config)?;
    Ok(run(model.path(), "hello", flags)?.0.tokens)
}

#[test]
fn answers_without_a_seed_are_independent() -> Result<()> {
    let model = tiny::folder()?;
    let draw = || {
        anyhow::Ok(run_as_given(model.path(), "hello", "--temperature 1 --max-tokens 20")?.0.tokens)
    };
    assert_ne!(draw()?, draw()?);
    Ok(())
}

#[test]
fn an_answer_has_no_limit_but_the_context_and_a_cut_is_reported() -> Result<()> {
    let model = tiny::folder()?;
    let (report, _) = run(model.path(), "hello", "")?;
    assert_eq!((report.tokens.len(), report.finish_reason), (396, "length"));
    assert!(report.to_string().ends_with("cut at the end of the model's context"));
    assert!(run(model.path(), "hello", "--max-tokens 2")?.0.to_string().contains("--max-tokens"));

    // Neither the cache nor the RoPE tables could cover this context.
    let mut config = tiny::config();
    config["max_position_embeddings"] = u32::MAX.into();
    config["eos_token_id"] = 7.into();
    write_json(model.path(), "config.json", &config)?;
    let (report, _) = run(model.path(), "hello", RANKED)?;
    assert!(report.finish_reason == "stop" && !report.to_string().contains("cut"));
    Ok(())
}

#[test]
fn the_generation_configs_settings_hold_unless_the_user_gives_others() -> Result<()> {
    let plain = tiny::folder()?;
    for (config, same_as, opposite) in [
        (json!({"temperature": 3.0}), "--temperature 3", "--temperature 0.6"),
        (json!({"do_sample": false, "temperature": 3.0}), "--temperature 0", "--temperature 0.6"),
        (json!({"top_k": 2}), "--top-k 2", "--top-k 0"),
        (json!({"top_p": 0.2}), "--top-p 0.2", "--top-p 1"),
        (json!({"min_p": 0.5}), "--min-p 0.5", "--min-p 0"),
        (json!({"repetition_penalty": 0.1}), "--repetition-penalty 0.1", "--repetition-penalty 1"),
    ] {
        let expected = tokens(plain.path(), same_as)?;
        assert_ne!(expected, tokens(plain.path(), "")?, "{config}");
        assert_eq!(tokens_with(&config, "--max-tokens 12")?, expected, "{config}");
        for flag in [opposite, "--no-model-defaults"] {
            assert_eq!(
                tokens_with(&config, &format!("--max-tokens 12 {flag}"))?,
                tokens(plain.path(), "")?
            );
        }
    }

    // Older models have these settings in their config.
    let greedy = tokens(plain.path(), "--temperature 0")?;
    let mut config = tiny::config();
    config["do_sample"] = false.into();
    write_json(plain.path(), "config.json", &config)?;
    assert_eq!(tokens(plain.path(), "")?, greedy);
    Ok(())
}

#[test]
fn the_generation_configs_bans_and_lengths_hold() -> Result<()> {
    for (mut config, expected) in [
        (json!({"suppress_tokens": [7, 9999]}), &[8, 8, 8, 8][..]),
        (json!({"bad_words_ids": [[7], [8]]}), &[9, 9, 9, 9]),
        (json!({"bad_words_ids": [[7, 7], [7, 8, 7]]}), &[7, 8, 8, 7]),
        (json!({"bad_words_ids": [[7]], "eos_token_id": 7}), &[]),
        (json!({"begin_suppress_tokens": [7]}), &[8, 7, 7, 7]),
        (json!({"no_repeat_ngram_size": 2}), &[7, 7, 8, 7]),
        (json!({"min_new_tokens": 2, "eos_token_id": 7}), &[8, 8]),
        (json!({"min_length": 6, "eos_token_id": 7}), &[8]),
        // Token 7 is an opening parenthesis.
        (json!({"stop_strings": "(("}), &[7, 7]),
    ] {
        config["max_new_tokens"] = 4.into();
        for draft in ["", "--draft lookup"] {
            assert_eq!(tokens_with(&config, &format!("{RANKED} {draft}"))?, expected, "{config}");
        }
    }
    let length = |config: Value, flags| anyhow::Ok(tokens_with(&config, flags)?.len());
    assert_eq!(length(json!({"max_length": 8}), "")?, 3);
    assert_eq!(length(json!({"max_length": 20}), "")?, 396);
    assert_eq!(length(json!({"max_new_tokens": 4}), "--max-tokens 6")?, 6);
    assert_eq!(length(json!({"max_new_tokens": 4}), "--max-tokens -1")?, 396);
    Ok(())
}

#[test]
fn a_way_of_sampling_that_we_lack_is_refused_by_name() -> Result<()> {
    let model = tiny::folder()?;
    for (field, neutral, other) in [
        ("num_beams", json!(1), json!(4)),
        ("typical_p", json!(1.0), json!(0.5)),
        ("sequence_bias", json!(null), json!([[[1], 2.0]])),
    ] {
        assert_eq!(tokens_with(&json!({field: neutral}), "--max-tokens 1")?.len(), 1);
        write_json(model.path(), "generation_config.json", &json!({field: other}))?;
        assert_fails(model.path(), "a", "", field);
        assert_eq!(tokens(model.path(), "--no-model-defaults")?.len(), 12);
    }
    for (key, value) in
        [("mirostat", I32(2)), ("xtc_probability", F32(0.5)), ("sequence", text("dry"))]
    {
        let file =
            tiny_file(GgmlDType::F32, |file| file.set(&format!("general.sampling.{key}"), value))?;
        assert_fails(&file.1, "a", "", key);
    }
    Ok(())
}

#[test]
fn a_gguf_files_settings_hold() -> Result<()> {
    let answer = |settings: &[(&str, _)], flags: &str| {
        let file = tiny_file(GgmlDType::F32, |file| {
            settings.iter().cloned().for_each(|(key, value)| file.set(key, value))
        });
        tokens(&file?.1, flags)
    };
    for (key, value, same_as) in [
        ("general.sampling.temp", F32(3.0), "--temperature 3"),
        ("general.sampling.top_k", I32(2), "--top-k 2"),
        ("general.sampling.top_p", F32(0.2), "--top-p 0.2"),
        ("general.sampling.min_p", F32(0.5), "--min-p 0.5"),
        ("general.sampling.penalty_repeat", F32(0.1), "--repetition-penalty 0.1"),
    ] {
        let found = answer(&[(key, value)], "")?;
        assert!(found == answer(&[], same_as)? && found != answer(&[], "")?, "{key}");
    }
    assert_eq!(
        answer(&[("tokenizer.ggml.suppress_tokens", Array(vec![I32(7), I32(-1)]))], RANKED)?,
        [8; 12]
    );
    let last_one = [
        ("general.sampling.penalty_repeat", F32(9.0)),
        ("general.sampling.penalty_last_n", I32(1)),
    ];
    assert_eq!(answer(&last_one, RANKED)?[..4], [7, 8, 7, 8]);
    Ok(())
}
