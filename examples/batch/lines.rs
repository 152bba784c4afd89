//! The requests file: a JSON object per line.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::common::settings::Settings;

/// How a result refers to its request.
pub struct Origin {
    /// Counted from 1, blank lines included.
    pub line: usize,
    /// Null if the line has none.
    pub id: Value,
}

/// Each line that is not blank, with its prompt and settings or what is wrong with it.
pub fn parse(file: &[u8]) -> impl Iterator<Item = (Origin, Result<(String, Settings)>)> {
    let lines =
        file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file).split(|&byte| byte == b'\n');
    lines.zip(1..).filter(|(text, _)| !text.trim_ascii().is_empty()).map(|(text, line)| {
        match serde_json::from_slice::<Map<_, _>>(text) {
            Ok(mut fields) => {
                let id = fields.remove("id").unwrap_or_default();
                let request = parse_fields(&id, fields);
                (Origin { line, id }, request)
            }
            Err(error) => {
                // serde_json counts its own lines, and has seen only one.
                let cause = error.to_string().replace("line 1 column", "column");
                (
                    Origin { line, id: Value::Null },
                    Err(anyhow::anyhow!("not a JSON object: {cause}")),
                )
            }
        }
    })
}

fn parse_fields(id: &Value, mut fields: Map<String, Value>) -> Result<(String, Settings)> {
    ensure!(!id.is_null(), "`id` is missing");
    let prompt = match fields.remove("prompt").context("`prompt` is missing")? {
        Value::String(prompt) => prompt,
        other => bail!("`prompt` is {other}, expected a string"),
    };
    // One at a time first, because serde's errors do not name the field.
    for (name, value) in &fields {
        let alone = Value::from_iter([(name.clone(), value.clone())]);
        Settings::deserialize(alone).with_context(|| format!("`{name}`"))?;
    }
    Ok((prompt, Settings::deserialize(Value::Object(fields))?))
}
