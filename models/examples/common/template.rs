//! Renders a chat template with the variables, functions, filters and tags that transformers gives it.

use std::fmt::Write;

use anyhow::Result;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value, context};
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::python::{invalid, python_str, to_json};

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
        jinja.add_filter("string", python_str);
        jinja.set_formatter(|out, _, value| Ok(out.write_str(&python_str(value)?)?));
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

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("strftime_now cannot use the format {format:?}")))?;
    Ok(text)
}
