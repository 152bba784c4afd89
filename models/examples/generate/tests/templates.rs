//! Chat templates and special tokens, as transformers treats them.

use anyhow::Result;
use chrono::Datelike;
use serde_json::{Value, json};

use super::families::made;
use super::program::{run, tokens};
use crate::common::files::read_json;
use crate::common::template::{Message, Template};
use crate::common::tiny::{self, write_json};

#[test]
fn templates_give_the_text_of_transformers() -> Result<()> {
    let expected: Value = read_json(&made("templates.json"))?;
    let messages: Vec<Message> = serde_json::from_value(expected["messages"].clone())?;
    let texts = expected["texts"].as_object().unwrap();
    assert!(!texts.is_empty());
    for (source, text) in texts {
        let template = Template::new(source, expected["special_tokens"].as_object().unwrap())?;
        assert_eq!(template.render(&messages)?, *text, "{source}");
    }
    Ok(())
}

#[test]
fn a_template_knows_the_year() -> Result<()> {
    let render = |source| Template::new(source, &Default::default())?.render(&[]);
    let before = chrono::Local::now().year();
    let year = render("{{ strftime_now('%Y') if strftime_now is defined else 1999 }}")?.parse()?;
    assert!((before..=chrono::Local::now().year()).contains(&year));
    assert!(render("{{ strftime_now('%Q') }}").is_err());
    Ok(())
}

#[test]
fn a_template_file_that_windows_saved_gives_the_same_prompt() -> Result<()> {
    let model = tiny::folder()?;
    let expected = run(model.path(), "a\nhello", "--max-tokens 12")?.0.tokens;
    std::fs::write(
        model.path().join("chat_template.jinja"),
        "\u{feff}a\r\n{{ messages[0].content }}\r\n",
    )?;
    assert_eq!(tokens(model.path(), "")?, expected);
    Ok(())
}

#[test]
fn special_tokens_come_from_either_file() -> Result<()> {
    let model = tiny::folder()?;
    let path = model.path();
    let [caret, hash] =
        ["^hello", "#hello"].map(|prompt| run(path, prompt, "--max-tokens 12").unwrap().0.tokens);
    std::fs::write(path.join("chat_template.jinja"), "{{ bos_token }}{{ messages[0].content }}")?;
    write_json(path, "special_tokens_map.json", &json!({"bos_token": {"content": "^"}}))?;
    for (settings, expected) in [
        (json!({"added_tokens_decoder": {}, "bos_token": null}), &caret),
        (json!({"bos_token": "#"}), &caret),
        (json!({"added_tokens_decoder": {}, "bos_token": "#"}), &hash),
    ] {
        write_json(path, "tokenizer_config.json", &settings)?;
        assert_eq!(&tokens(path, "")?, expected);
    }
    // Token 64 is the letter a.
    let only_a = r#"--logit-bias {"64":100}"#;
    assert_eq!(tokens(path, only_a)?, [64; 12]);
    write_json(path, "special_tokens_map.json", &json!({"eos_token": "a"}))?;
    assert!(tokens(path, only_a)?.is_empty());
    Ok(())
}
