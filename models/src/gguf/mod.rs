//! A model in one GGUF file, or in the parts of a split one.

mod config;
mod header;
mod metadata;
mod names;
mod pre_tokenizers;
mod sampling;
mod tokenizer;
mod vocabulary;
mod weights;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::header::{Header, Stored};
use self::metadata::Metadata;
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
            for (name, stored) in read_part(number)?.tensors {
                ensure!(
                    !tensors.contains_key(&name),
                    "two of its parts have a tensor named {name}"
                );
                tensors.insert(name, stored);
            }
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
