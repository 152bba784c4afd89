//! Chat templates and special tokens, as transformers treats them.

use anyhow::Result;
use candle_decode_fixtures::tiny::{self, write_json};
use candle_decode_models::{Message, Prompt};
use serde_json::json;

use super::program::{assert_fails, open, run, tokens};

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
        (json!({"bos_token": null}), &caret),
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

#[test]
fn named_templates_may_be_a_list_or_an_object_and_need_a_default() -> Result<()> {
    let model = tiny::folder()?;
    let path = model.path();
    let expected = run(path, "<hello>", "--max-tokens 12")?.0.tokens;
    let source = "<{{ messages[0].content }}>";
    for named in [
        json!({"rag": "{{ 1 }}", "default": source}),
        json!([{"name": "default", "template": source}]),
    ] {
        write_json(path, "tokenizer_config.json", &json!({"chat_template": named}))?;
        assert_eq!(tokens(path, "")?, expected);
    }
    write_json(path, "tokenizer_config.json", &json!({"chat_template": {"rag": source}}))?;
    assert_fails(path, "a", "", "none is named default");
    assert_eq!(tokens(path, "--raw")?.len(), 12);
    Ok(())
}

#[test]
fn no_role_is_dropped_silently() -> Result<()> {
    let folder = tiny::folder()?;
    let text_of = |known: &str, role: &str| -> Result<String> {
        let template =
            "{% for m in messages if m.role in ROLES %}{{ m.role }}:{{ m.content }};{% endfor %}";
        std::fs::write(
            folder.path().join("chat_template.jinja"),
            template.replace("ROLES", known),
        )?;
        let model = open(folder.path())?;
        let tokens = model
            .encode(&Prompt::chat([Message::new(role, "terse"), Message::new("user", "hi")]))?;
        model.tokenizer().decode(&tokens, false).map_err(anyhow::Error::msg)
    };
    assert_eq!(text_of("['system', 'user']", "developer")?, "system:terse;user:hi;");
    assert_eq!(text_of("['developer', 'user']", "developer")?, "developer:terse;user:hi;");
    for role in ["system", "tool", "narrator"] {
        let error = text_of("['user']", role).unwrap_err().to_string();
        assert!(error.contains(&format!("leaves out messages of the role \"{role}\"")), "{error}");
    }
    Ok(())
}
