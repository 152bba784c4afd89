//! A model in one GGUF file, or in the parts of a split one.

#[cfg(test)]
pub mod dequantized;
mod header;
mod model;
mod tokenizer;
mod weights;
#[cfg(test)]
pub mod writing;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::quantized::gguf_file::Value;

use self::header::{Header, Stored};
pub use self::weights::GgufWeights;

pub struct Gguf {
    metadata: Metadata,
    tensors: BTreeMap<String, Stored>,
}

impl Gguf {
    /// Reads the headers alone. `path` may be any part of a split file.
    pub fn open(path: &Path) -> Result<Self> {
        let Header { metadata, tensors } = Header::read(path)?;
        let count = metadata.find::<usize>("split.count")?.unwrap_or(1);
        if count <= 1 {
            return Ok(Self { metadata, tensors });
        }

        let number = metadata.get::<usize>("split.no")?.saturating_add(1);
        let suffix = |number| format!("-{number:05}-of-{count:05}.gguf");
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let stem = name.strip_suffix(&suffix(number)).with_context(|| {
            format!("it is part {number} of {count}, so its name must end in {}", suffix(number))
        })?;
        let read_part = |number| {
            let path = path.with_file_name(format!("{stem}{}", suffix(number)));
            Header::read(&path)
                .with_context(|| format!("part {number} of {count}, {}", path.display()))
        };
        // Only the first part has the model's metadata.
        let Header { metadata, mut tensors } = read_part(1)?;
        for number in 2..=count {
            tensors.extend(read_part(number)?.tensors);
        }
        let expected = metadata.get::<usize>("split.tensors.count")?;
        ensure!(
            tensors.len() == expected,
            "its {count} parts have {} tensors, but split.tensors.count is {expected}",
            tensors.len()
        );
        Ok(Self { metadata, tensors })
    }

    fn tensor(&self, name: &str) -> Result<&Stored> {
        self.tensors.get(name).with_context(|| format!("tensor {name} is missing"))
    }
}

struct Metadata(HashMap<String, Value>);

impl Metadata {
    /// The value of a key that a file may lack.
    fn find<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let convert = |value| {
            T::from_value(value).with_context(|| match value {
                Value::Array(_) => format!("{key} is a list, expected {}", T::describe()),
                _ => format!("{key} is {value:?}, expected {}", T::describe()),
            })
        };
        self.0.get(key).map(convert).transpose()
    }

    fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.find(key)?.with_context(|| format!("{key} is missing"))
    }
}

trait FromValue<'a>: Sized {
    fn describe() -> String;
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($type:ty, $description:literal, $convert:expr) => {
        impl<'a> FromValue<'a> for $type {
            fn describe() -> String {
                $description.into()
            }

            fn from_value(value: &'a Value) -> Option<Self> {
                ($convert)(value)
            }
        }
    };
}

from_value!(&'a str, "text", |value: &'a Value| value.to_string().ok().map(String::as_str));
from_value!(f32, "an f32", |value: &Value| value.to_f32().ok());
from_value!(bool, "true or false", |value: &Value| value.to_bool().ok());
from_value!(usize, "a whole number of 0 or more", |value: &Value| match *value {
    Value::I32(number) => number.try_into().ok(),
    _ => value.to_u64().ok()?.try_into().ok(),
});

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn describe() -> String {
        format!("a list of which each is {}", T::describe())
    }

    fn from_value(value: &'a Value) -> Option<Self> {
        value.to_vec().ok()?.iter().map(T::from_value).collect()
    }
}
