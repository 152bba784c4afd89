//! A folder's tokenizer gives transformers' tokens. `tests/families/make_tokenizers.py` makes the cases.

use anyhow::Result;
use candle_decode_fixtures::read_json;
use candle_decode_fixtures::tiny::{self, write_json};
use candle_decode_models::Prompt;
use serde_json::json;

use super::families::made;
use super::program::open;

#[test]
fn every_setting_of_a_tokenizer_gives_the_tokens_of_transformers() -> Result<()> {
    let made = read_json(&made("tokenizers.json"))?;
    let cases = made["cases"].as_array().unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let folder = tiny::folder()?;
        write_json(
            folder.path(),
            "tokenizer.json",
            &made["tokenizers"][case["tokenizer"].as_str().unwrap()],
        )?;
        for (name, contents) in case["files"].as_object().unwrap() {
            write_json(folder.path(), name, contents)?;
        }
        std::fs::write(
            folder.path().join("chat_template.jinja"),
            made["template"].as_str().unwrap(),
        )?;
        let model = open(folder.path())?;
        let raw = model.encode(&Prompt::Raw(made["text"].as_str().unwrap().into()))?;
        let chat = model.encode(&Prompt::User(made["message"].as_str().unwrap().into()))?;
        assert_eq!(json!({"raw": raw, "chat": chat}), case["ids"], "{}", case["files"]);
    }
    Ok(())
}
