//! The forms in which clients write a request, and the limits on its size.

use anyhow::Result;
use candle_decode_fixtures::tiny;
use clap::Parser;
use serde_json::{Value, json};

use super::serving::file;
use super::{by_id, run};
use crate::{Args, serve_pipe};

#[test]
fn requests_without_a_seed_are_independent() -> Result<()> {
    let model = tiny::folder()?;
    let lines =
        (0..4).map(|id| json!({"id": id, "prompt": "hello", "temperature": 1, "max_tokens": 20}));
    let (_, results) = run(model.path(), file(lines), "")?;
    let answers = std::collections::BTreeSet::from_iter(
        results.iter().map(|result| result["tokens"].to_string()),
    );
    assert_eq!(answers.len(), 4);
    Ok(())
}

#[test]
fn the_forms_of_other_servers_give_the_plain_forms_answer() -> Result<()> {
    let model = tiny::folder()?;
    let template = "{% for m in messages %}{{ m.name }}{{ m.content }}{% endfor %}{{ tail }}";
    std::fs::write(model.path().join("chat_template.jinja"), template)?;
    let answer = |mut line: Value| -> Result<Value> {
        for (name, value) in [("id", 1), ("seed", 0), ("max_tokens", 8)] {
            line.as_object_mut().unwrap().entry(name).or_insert(value.into());
        }
        Ok(run(model.path(), file([line]), "")?.1.remove(0))
    };
    let user = |content: Value| json!({"role": "user", "content": content});
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let plain = answer(json!({"prompt": "a\nb"}))?;
    assert_eq!(plain["tokens"].as_array().map(Vec::len), Some(8));
    for line in [
        json!({"messages": [user(parts)]}),
        json!({"messages": [user("a\nb".into()), {"role": "assistant", "content": null}]}),
        json!({"messages": [{"role": "user", "name": "a", "content": "\nb"}]}),
        json!({"messages": [user("a".into())], "chat_template_kwargs": {"tail": "\nb"}}),
        json!({"prompt": "a", "chat_template_kwargs": {"tail": "\nb"}}),
        json!({"prompt": [64, 198, 65]}),
        json!({"prompt": "a\nb", "model": "m", "user": "u", "stream": false, "tools": [], "echo": null}),
        json!({"prompt": "a\nb", "logprobs": false, "top_logprobs": 0}),
    ] {
        assert_eq!(answer(line.clone())?, plain, "{line}");
    }
    let with_alternatives = answer(json!({"prompt": "a", "logprobs": 2.0}))?;
    assert_eq!(with_alternatives["logprobs"][0]["top_logprobs"].as_array().map(Vec::len), Some(2));
    for limit in [json!(-1), Value::Null] {
        assert_eq!(
            answer(json!({"prompt": "a", "max_tokens": limit}))?["tokens"].as_array().map(Vec::len),
            Some(400)
        );
    }

    for (line, cause) in [
        (json!({"prompt": "a", "stream": true}), "`stream`"),
        (json!({"prompt": [256]}), "token 256"),
        (json!({"prompt": []}), "empty"),
        (json!({"prompt": "a", "max_tokens": -2}), "`max_tokens`"),
        (json!({"prompt": "a", "logprobs": false, "top_logprobs": 1}), "`top_logprobs`"),
        (json!({"messages": [user(json!([{"type": "image_url"}]))]}), "image_url"),
        (json!({"prompt": "a", "chat_template_kwargs": {"messages": []}}), "`messages`"),
    ] {
        let error = answer(line)?["error"].to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}

#[test]
fn an_id_comes_back_as_it_was_written() -> Result<()> {
    let model = tiny::folder()?;
    let args = Args::try_parse_from([
        "batch",
        "--requests",
        "-",
        "--model",
        model.path().to_str().unwrap(),
    ])?;
    for id in ["18446744073709551617", "1.50", r#"{"b":1,"a":1e400}"#] {
        let lines =
            format!("{{\"id\": {id}, \"prompt\": \"a\", \"max_tokens\": 1}}\n{{\"id\": {id}}}");
        let mut out = Vec::new();
        serve_pipe(&args, std::io::Cursor::new(lines), &mut out)?;
        assert_eq!(String::from_utf8(out)?.matches(&format!("\"id\":{id},")).count(), 2);
    }
    Ok(())
}

#[test]
fn a_request_past_a_limit_fails_alone() -> Result<()> {
    let model = tiny::folder()?;
    let stops = Vec::from_iter((0..100_000).map(|number| number.to_string()));
    let too_large = [
        (json!({"id": 0, "prompt": "a", "n": 256, "stop": stops}), "100000 strings"),
        (json!({"id": 0, "prompt": "a", "stop": "a".repeat(5000)}), "5000 bytes"),
        (
            json!({"id": 0, "prompt": "a", "n": 256, "banned_tokens": vec![1; 20_000]}),
            "20000 tokens",
        ),
        (json!({"id": 0, "prompt": "a", "stop": "a".repeat(5 << 20)}), "`stop` has 5242882 bytes"),
        (json!({"id": "a".repeat(70_000), "prompt": "a"}), "`id` has 70002 bytes"),
    ];
    let mut lines = file(too_large.iter().map(|(line, _)| line.clone()));
    lines += &" ".repeat(33 << 20);
    lines += "\n{\"id\": 1, \"prompt\": \"a\", \"max_tokens\": 2}";
    let (_, results) = run(model.path(), lines, "")?;
    let causes =
        too_large.iter().map(|(_, cause)| *cause).chain(["line 6: the line has more than"]);
    for (result, cause) in results.iter().zip(causes) {
        assert!(result["error"].to_string().contains(cause), "{}", result["error"]);
    }
    assert_eq!((results.len(), results[6]["tokens"].as_array().map(Vec::len)), (7, Some(2)));
    Ok(())
}

#[test]
fn a_model_of_windows_takes_a_prompt_that_is_longer_than_its_cache() -> Result<()> {
    let model = tiny::folder()?;
    let mut config = tiny::config();
    config["model_type"] = "mistral".into();
    config["sliding_window"] = 64.into();
    tiny::write_json(model.path(), "config.json", &config)?;
    let line = file([json!({"id": 1, "prompt": "abc".repeat(106), "max_tokens": 9, "seed": 0})]);
    let answers = |flags| anyhow::Ok(by_id(run(model.path(), &line, flags)?.1));
    let roomy = answers("--device cpu --cache-tokens 1024")?;
    assert_eq!(roomy[&1]["tokens"].as_array().map(Vec::len), Some(9));
    assert_eq!(answers("--device cpu --cache-tokens 256")?, roomy);
    Ok(())
}
