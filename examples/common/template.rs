//! Renders a chat template with the variables, functions, filters and tags that transformers gives it.

use std::fmt::Write;

use anyhow::Result;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value, context};
use regex::Regex;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

pub struct Template {
    jinja: Environment<'static>,
    source: String,
}

impl Template {
    /// Each entry of `special_tokens`, such as `bos_token`, becomes a variable.
    pub fn new(
        source: &str,
        special_tokens: &serde_json::Map<String, serde_json::Value>,
    ) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        minijinja_contrib::add_to_environment(&mut jinja);
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        jinja.add_function("strftime_now", strftime_now);
        jinja.add_filter("tojson", to_json);
        // In Python none is not iterable, and strings and mappings count as sequences.
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map)
        });
        for (name, token) in special_tokens {
            jinja.add_global(name.clone(), Value::from_serialize(token));
        }

        // Jinja reads every kind of line ending as a newline.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        // A `generation` block only marks text for training, and MiniJinja has no custom tags.
        let source = Regex::new(r"(\{%[-+]?\s*(end)?)generation(\s*[-+]?%\})")?
            .replace_all(&source, "${1}with${3}");
        Ok(Self { jinja, source: source.into_owned() })
    }

    /// The conversation, up to where the assistant's next turn begins.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let variables =
            context! { messages, tools => (), documents => (), add_generation_prompt => true };
        Ok(self.jinja.render_str(&self.source, variables)?)
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("strftime_now cannot use the format {format:?}")))?;
    Ok(text)
}

/// Python's `json.dumps`. MiniJinja's own filter leaves out the spaces, and escapes for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (&comma[..], &colon[..]),
        Some(other) => return Err(invalid(format!("separators are {other:?}, expected two"))),
        None if indent.is_some() => (",", ": "),
        None => (", ", ": "),
    };
    let sorts_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    options.assert_all_used()?;

    let text = JsonStyle { indent, comma, colon, sorts_keys }.write(value, 0)?;
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte < 0x7f => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(if is_ascii { text.encode_utf16().map(escape).collect() } else { text })
}

struct JsonStyle<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    sorts_keys: bool,
}

impl JsonStyle<'_> {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (open, close) = match value.kind() {
            ValueKind::Map => ('{', '}'),
            ValueKind::Seq | ValueKind::Iterable => ('[', ']'),
            _ => return serde_json::to_string(value).map_err(|error| invalid(error.to_string())),
        };
        let is_map = value.kind() == ValueKind::Map;
        let mut items = Vec::from_iter(value.try_iter()?);
        if is_map && self.sorts_keys {
            items.sort();
        }
        let new_line = |depth: usize| match self.indent {
            Some(width) if !items.is_empty() => format!("\n{}", " ".repeat(width * depth)),
            _ => String::new(),
        };
        let mut entries = Vec::new();
        for item in &items {
            let mut entry = new_line(depth + 1);
            if is_map {
                entry += &self.write(&item.to_string().into(), depth)?;
                entry += self.colon;
                entry += &self.write(&value.get_item(item)?, depth + 1)?;
            } else {
                entry += &self.write(item, depth + 1)?;
            }
            entries.push(entry);
        }
        Ok(format!("{open}{}{}{close}", entries.join(self.comma), new_line(depth)))
    }
}
