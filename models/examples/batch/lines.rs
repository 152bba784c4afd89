//! The requests as they are written: a JSON object per line.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_decode_models::{Job, Message, Model, Prompt, Settings};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

/// This is twice the longest prompt, since JSON escapes some of its characters.
const MAX_LINE_BYTES: usize = 32 << 20;
/// Parsed JSON takes up to forty times its size. This holds a bias for every token of a large vocabulary.
const MAX_SETTING_BYTES: usize = 4 << 20;
/// Every answer repeats its request's ID.
const MAX_ID_BYTES: usize = 64 << 10;
/// These fields of OpenAI's say nothing about an answer, so any value will do.
const IGNORED_FIELDS: [&str; 7] =
    ["model", "user", "metadata", "store", "service_tier", "stream_options", "parallel_tool_calls"];

/// How a result refers to its request.
#[derive(Clone)]
pub struct Origin {
    /// Counted from 1, blank lines included.
    pub line: usize,
    /// The ID as it was written, if the line has one.
    pub id: Option<Arc<RawValue>>,
}

pub struct Request {
    pub job: Job,
    /// Only the answers of a line that has `n` show their index.
    pub shows_index: bool,
}

pub type Line = (Origin, Result<Request>);

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// Each line that is not blank, with what it asks for or what is wrong with it. With `raw`, prompts go
/// without the chat template.
pub fn read(
    mut input: impl BufRead,
    model: Model,
    raw: bool,
) -> impl Iterator<Item = io::Result<Line>> {
    let texts = std::iter::from_fn(move || next_line(&mut input).transpose());
    texts.zip(1..).filter_map(move |(text, line)| {
        text.map(|text| parse(&text, line, &model, raw)).transpose()
    })
}

/// Of a line that is too long, only enough is kept to tell that.
fn next_line(input: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut text = Vec::new();
    if input.take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut text)? == 0 {
        return Ok(None);
    }
    if text.pop_if(|last| *last == b'\n').is_none() && text.len() > MAX_LINE_BYTES {
        input.skip_until(b'\n')?;
    }
    Ok(Some(text))
}

fn parse(text: &[u8], line: usize, model: &Model, raw: bool) -> Option<Line> {
    let mut origin = Origin { line, id: None };
    if text.len() > MAX_LINE_BYTES {
        return Some((origin, Err(anyhow!("the line has more than {MAX_LINE_BYTES} bytes"))));
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    if text.trim_ascii().is_empty() {
        return None;
    }
    let request = split(text).and_then(|mut fields| {
        let id = take(&mut fields, "id").context("`id` is missing")?;
        check_size("id", id, MAX_ID_BYTES)?;
        origin.id = Some(id.to_owned().into());
        let prompt = prompt(&mut fields, raw)?;
        let settings = settings(fields)?;
        Ok(Request { job: model.job(&prompt, &settings)?, shows_index: settings.n.is_some() })
    });
    Some((origin, request))
}

fn split(text: &[u8]) -> Result<Fields<'_>> {
    // serde_json counts its own lines, and has seen only one.
    let cause = |error: serde_json::Error| error.to_string().replace("line 1 column", "column");
    serde_json::from_slice(text).map_err(|error| anyhow!("not a JSON object: {}", cause(error)))
}

/// Removes a field, which counts as absent if it is null.
fn take<'a>(fields: &mut Fields<'a>, name: &str) -> Option<&'a RawValue> {
    fields.remove(name).filter(|value| value.get() != "null")
}

fn check_size(name: &str, value: &RawValue, limit: usize) -> Result<()> {
    let bytes = value.get().len();
    ensure!(bytes <= limit, "`{name}` has {bytes} bytes, expected at most {limit}");
    Ok(())
}

fn value<T: DeserializeOwned>(name: &str, value: &RawValue, limit: usize) -> Result<T> {
    check_size(name, value, limit)?;
    serde_json::from_str(value.get()).with_context(|| format!("`{name}`"))
}

fn prompt(fields: &mut Fields<'_>, raw: bool) -> Result<Prompt> {
    let variables = take(fields, "chat_template_kwargs");
    let variables = variables.map(|given| value("chat_template_kwargs", given, MAX_SETTING_BYTES));
    let variables: Map<String, Value> = variables.transpose()?.unwrap_or_default();
    let messages = match (take(fields, "prompt"), take(fields, "messages")) {
        (Some(tokens), None) if tokens.get().starts_with('[') => {
            return Ok(Prompt::Tokens(value("prompt", tokens, MAX_LINE_BYTES)?));
        }
        (Some(text), None) => match value("prompt", text, MAX_LINE_BYTES)? {
            text if raw => return Ok(Prompt::Raw(text)),
            text if variables.is_empty() => return Ok(Prompt::User(text)),
            text => vec![Message::new("user", text)],
        },
        (None, Some(_)) if raw => {
            bail!("`messages` need the chat template, which --raw leaves out")
        }
        (None, Some(messages)) => value("messages", messages, MAX_LINE_BYTES)?,
        (None, None) => bail!("`prompt` is missing, and so is `messages`"),
        (Some(_), Some(_)) => bail!("there are both `prompt` and `messages`, expected one of them"),
    };
    Ok(Prompt::Chat { messages, variables })
}

fn settings(fields: Fields<'_>) -> Result<Settings> {
    // Clients send these fields of OpenAI's even when they ask for nothing by them.
    let neutral = json!({
        "stream": false, "echo": false, "best_of": 1, "suffix": "", "tools": [], "tool_choice": "none",
        "response_format": {"type": "text"},
    });
    let mut settings = Map::new();
    for (name, given) in fields.into_iter().filter(|(name, _)| !IGNORED_FIELDS.contains(&&name[..]))
    {
        let given: Value = value(&name, given, MAX_SETTING_BYTES)?;
        if let Some(neutral) = neutral.get(&name) {
            ensure!(
                given.is_null() || given == *neutral,
                "`{name}` is not implemented, unless it is {neutral}"
            );
            continue;
        }
        // Each field is tried alone first, because serde's errors do not name it.
        let alone = Value::from_iter([(name.clone(), given.clone())]);
        Settings::deserialize(alone).with_context(|| format!("`{name}`"))?;
        settings.insert(name, given);
    }
    Ok(Settings::deserialize(Value::Object(settings))?)
}
