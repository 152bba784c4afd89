//! What a server's clients use: chats, stop strings, several answers, shared prefixes, drafts and a pipe.

use std::io::{BufRead, BufReader, Write};

use anyhow::Result;
use clap::Parser;
use serde_json::{Value, json};

use super::{by_id, run};
use crate::{Args, serve_pipe};
use candle_decode_fixtures::tiny;

pub fn file(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

#[test]
fn messages_go_through_the_template_and_find_earlier_turns_cached() -> Result<()> {
    let model = tiny::folder()?;
    let system = json!({"role": "system", "content": "s".repeat(70)});
    let chat = |id: usize| {
        let user = json!({"role": "user", "content": id.to_string()});
        json!({"id": id, "messages": [system, user], "max_tokens": 5, "seed": 0})
    };
    let spelled_out = json!({"id": 2, "prompt": format!("system:{};user:2;", "s".repeat(70)), "max_tokens": 5, "seed": 0});
    let expected = run(model.path(), file([spelled_out]), "")?.1.remove(0);
    let error =
        |line, flags| anyhow::Ok(run(model.path(), file([line]), flags)?.1[0]["error"].to_string());
    assert!(error(chat(1), "")?.contains("template"));

    let template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";
    std::fs::write(model.path().join("chat_template.jinja"), template)?;
    let results = by_id(run(model.path(), file([chat(1), chat(2)]), "")?.1);
    assert_eq!([&results[&1]["cached_tokens"], &results[&2]["cached_tokens"]], [0, 64]);
    assert_eq!(results[&2]["tokens"], expected["tokens"]);

    assert!(error(chat(1), "--raw")?.contains("--raw"));
    for (line, cause) in [
        (json!({"id": 1, "messages": []}), "`messages`"),
        (json!({"id": 1, "messages": [{"role": "user"}]}), "`content`"),
        (json!({"id": 1, "messages": [system], "prompt": "a"}), "both"),
        (json!({"id": 1, "prompt": "a", "n": 0}), "`n`"),
        (json!({"id": 1, "prompt": "a", "stop": [""]}), "stop"),
        (json!({"id": 1, "prompt": "a", "stop": 7}), "`stop`"),
    ] {
        let error = error(line, "")?;
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}

#[test]
fn each_of_several_answers_has_its_own_seed_and_its_own_stop() -> Result<()> {
    let model = tiny::folder()?;
    // Tokens 64 to 66 are the letters a to c.
    let line = |seed: u64, n: Option<usize>, stop: Value| {
        let bias = json!({"64": 100, "65": 100, "66": 100});
        json!({"id": "x", "prompt": "hello", "max_tokens": 40, "temperature": 5, "logit_bias": bias,
               "seed": seed, "n": n, "stop": stop})
    };
    let (_, mut results) = run(model.path(), file([line(7, Some(3), json!(["abc", "cc"]))]), "")?;
    results.sort_by_key(|result| result["index"].as_u64());
    assert_eq!(results.len(), 3);
    for (index, result) in (0..).zip(&results) {
        let free = run(model.path(), file([line(7 + index, None, Value::Null)]), "")?.1.remove(0);
        let text = free["text"].as_str().unwrap();
        let end = ["abc", "cc"].iter().filter_map(|stop| text.find(stop)).min().unwrap();
        assert_eq!((&result["index"], &result["text"]), (&json!(index), &json!(text[..end])));
        assert_eq!((&result["finish_reason"], free.get("index")), (&json!("stop"), None));
    }
    let first = run(model.path(), file([line(7, None, json!("b"))]), "")?.1.remove(0);
    assert!(first["finish_reason"] == "stop" && !first["text"].to_string().contains('b'));
    Ok(())
}

#[test]
fn drafts_save_steps_and_change_no_answer() -> Result<()> {
    let model = tiny::folder()?;
    let lines = (0..3).map(|id| {
        let bias = json!({"64": 100, "65": 100 - 2 * id});
        json!({"id": id, "prompt": "ab".repeat(id + 1), "max_tokens": 50, "temperature": 0, "logit_bias": bias})
    });
    let lines = file(lines);
    let (plain, expected) = run(model.path(), &lines, "--device cpu")?;
    let (drafted, found) = run(model.path(), &lines, "--device cpu --draft lookup")?;
    assert_eq!(by_id(found), by_id(expected));
    assert!(
        drafted.totals.accepted_drafts > 30 && drafted.totals.steps < plain.totals.steps,
        "{drafted}"
    );
    Ok(())
}

#[test]
fn a_pipe_is_answered_while_it_is_open() -> Result<()> {
    let model = tiny::folder()?;
    let args = Args::try_parse_from([
        "batch",
        "--requests",
        "-",
        "--model",
        model.path().to_str().unwrap(),
    ])?;
    let (requests, mut client) = std::io::pipe()?;
    let (results, mut out) = std::io::pipe()?;
    let server = std::thread::spawn(move || serve_pipe(&args, BufReader::new(requests), &mut out));
    let mut results = BufReader::new(results).lines();
    let mut ask = |line: &str| -> Result<Value> {
        writeln!(client, "{line}")?;
        Ok(serde_json::from_str(&results.next().expect("an answer")?)?)
    };

    let line = json!({"id": 1, "prompt": "a".repeat(40), "max_tokens": 3, "seed": 0}).to_string();
    let first = ask(&line)?;
    assert_eq!(first, run(model.path(), &line, "")?.1[0]);
    assert_eq!(ask("{")?["line"], 2);
    let second = ask(&line)?;
    assert_eq!((&second["tokens"], &second["cached_tokens"]), (&first["tokens"], &json!(32)));

    // The end of the input still lets the last request finish.
    write!(client, "{line}")?;
    drop(client);
    let summary = server.join().expect("no panic")?;
    assert_eq!((summary.answered, summary.failed, results.count()), (3, 1, 1));
    Ok(())
}
