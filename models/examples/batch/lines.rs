//! The requests as they are written: a JSON object per line.

use std::io::{self, BufRead};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::common::chat::Prompt;
use crate::common::settings::{Settings, whole_number};

/// All answers of a request run together, and no more than this do on the CPU.
const MAX_ANSWERS: usize = 256;

/// How a result refers to its request.
#[derive(Clone)]
pub struct Origin {
    /// Counted from 1, blank lines included.
    pub line: usize,
    /// Null if the line has none.
    pub id: Value,
}

pub struct Line {
    pub prompt: Prompt,
    pub settings: Settings,
    /// The number of answers, if the line gives it.
    pub n: Option<usize>,
}

/// Each line that is not blank, with what it asks for or what is wrong with it.
pub fn read(input: impl BufRead) -> impl Iterator<Item = io::Result<(Origin, Result<Line>)>> {
    let lines = input.split(b'\n').zip(1..);
    lines.filter_map(|(text, line)| text.map(|text| parse(&text, line)).transpose())
}

fn parse(text: &[u8], line: usize) -> Option<(Origin, Result<Line>)> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    if text.trim_ascii().is_empty() {
        return None;
    }
    Some(match serde_json::from_slice::<Map<_, _>>(text) {
        Ok(mut fields) => {
            let id = fields.remove("id").unwrap_or_default();
            let request = parse_fields(&id, fields);
            (Origin { line, id }, request)
        }
        Err(error) => {
            // serde_json counts its own lines, and has seen only one.
            let cause = error.to_string().replace("line 1 column", "column");
            (Origin { line, id: Value::Null }, Err(anyhow!("not a JSON object: {cause}")))
        }
    })
}

fn parse_fields(id: &Value, mut fields: Map<String, Value>) -> Result<Line> {
    ensure!(!id.is_null(), "`id` is missing");
    let mut take = |name| fields.remove(name).filter(|value| !value.is_null());
    let prompt = match (take("prompt"), take("messages")) {
        (Some(Value::String(text)), None) => Prompt::Text(text),
        (Some(other), None) => bail!("`prompt` is {other}, expected a string"),
        (None, Some(messages)) => {
            Prompt::Messages(Vec::deserialize(messages).context("`messages`")?)
        }
        (None, None) => bail!("`prompt` is missing, and so is `messages`"),
        (Some(_), Some(_)) => bail!("there are both `prompt` and `messages`, expected one of them"),
    };
    let n = take("n").map(|n| match whole_number(&n) {
        Ok(Some(n @ 1..=MAX_ANSWERS)) => Ok(n),
        _ => bail!("`n` is {n}, expected 1 to {MAX_ANSWERS}"),
    });
    // One at a time first, because serde's errors do not name the field.
    for (name, value) in &fields {
        let alone = Value::from_iter([(name.clone(), value.clone())]);
        Settings::deserialize(alone).with_context(|| format!("`{name}`"))?;
    }
    Ok(Line { prompt, settings: Settings::deserialize(Value::Object(fields))?, n: n.transpose()? })
}
