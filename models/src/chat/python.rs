//! Template values as Python writes them, since a prompt must match transformers' to the character.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::marks::MARKS;

/// No JSON is indented by more, and the limit keeps a template from asking for gigabytes of spaces.
const MAX_INDENT: usize = 64;

pub fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// A value as Python prints it. MiniJinja quotes the strings in a list or a mapping differently.
pub fn python_str(value: &Value) -> Result<String, Error> {
    let entry = |item: Value| match value.kind() {
        ValueKind::Map => {
            Ok(format!("{}: {}", python_repr(&item)?, python_repr(&value.get_item(&item)?)?))
        }
        _ => python_repr(&item),
    };
    let entries =
        || Ok::<_, Error>(value.try_iter()?.map(entry).collect::<Result<Vec<_>, _>>()?.join(", "));
    Ok(match value.kind() {
        ValueKind::Map => format!("{{{}}}", entries()?),
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", entries()?),
        _ => value.to_string(),
    })
}

fn python_repr(value: &Value) -> Result<String, Error> {
    let Some(text) = value.as_str() else { return python_str(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |c: char| match c {
        '\n' | '\r' | '\t' | '\\' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ if c.is_control() => format!("\\x{:02x}", c as u32),
        _ => c.to_string(),
    };
    Ok(format!("{quote}{}{quote}", String::from_iter(text.chars().map(escape))))
}

/// Python's `json.dumps`. MiniJinja's own filter leaves out the spaces, and escapes for HTML.
pub fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if let Some(width @ MAX_INDENT..) = indent {
        return Err(invalid(format!("indent is {width}, expected less than {MAX_INDENT}")));
    }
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
    // A mark has to survive, since it is no part of the text.
    let escape = |c: char| match c < '\x7f' || MARKS.contains(&c) {
        true => c.to_string(),
        false => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    Ok(if is_ascii { text.chars().map(escape).collect() } else { text })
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
