//! A GGUF file, or all parts of a split one.

mod error;
mod header;
mod metadata;

use std::collections::BTreeMap;
use std::path::Path;

pub use self::error::GgufError;
use self::error::{Result, malformed, require};
use self::header::{Header, Stored};
pub use self::metadata::{Metadata, MetadataValue};
use super::Weight;

/// The header of a GGUF file: its metadata, and its tensors, whose bytes stay in the file until a layer is
/// made of them.
///
/// A header takes about its own size in memory, and a damaged one gives an error that names the cause. It
/// may have up to 128 MiB, and 65,536 keys and as many tensors in each part. In names and keys, all but
/// printable ASCII is escaped.
///
/// ```no_run
/// use candle_core::Device;
/// use candle_decode::nn::QuantizedLinear;
/// use candle_decode::weights::Gguf;
///
/// let file = Gguf::open("model-IQ4_XS.gguf")?;
/// let layers: usize = file.metadata().get("llama.block_count")?;
/// let head = QuantizedLinear::from_weight(&file.tensor("output.weight")?, None, &Device::Cpu)?;
/// let norm = file.tensor("output_norm.weight")?.dequantize(&Device::Cpu)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Gguf {
    metadata: Metadata,
    tensors: BTreeMap<String, Stored>,
}

impl Gguf {
    /// Reads the headers alone. `path` may be any part of a split file.
    ///
    /// # Errors
    /// If a part cannot be read, or is damaged or cut short.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let Header { metadata, tensors } = Header::read(path)?;
        let count = metadata.find::<usize>("split.count")?.unwrap_or(1);
        if count <= 1 {
            return Ok(Self { metadata, tensors });
        }

        let number = metadata.get::<usize>("split.no")?.saturating_add(1);
        let suffix = |number| format!("-{number:05}-of-{count:05}.gguf");
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let stem = name.strip_suffix(&suffix(number)).ok_or_else(|| {
            malformed!("it is part {number} of {count}, so its name must end in {}", suffix(number))
        })?;
        let read_part = |number| {
            let path = path.with_file_name(format!("{stem}{}", suffix(number)));
            Header::read(&path).map_err(|error| {
                error.within(format_args!("part {number} of {count}, {}", path.display()))
            })
        };
        // Only the first part has the model's metadata.
        let Header { metadata, mut tensors } = read_part(1)?;
        for number in 2..=count {
            for (name, stored) in read_part(number)?.tensors {
                require!(
                    !tensors.contains_key(&name),
                    "two of its parts have a tensor named {name}"
                );
                tensors.insert(name, stored);
            }
        }
        let expected = metadata.get::<usize>("split.tensors.count")?;
        let found = tensors.len();
        require!(
            found == expected,
            "its {count} parts have {found} tensors, but split.tensors.count is {expected}"
        );
        Ok(Self { metadata, tensors })
    }

    /// The file's keys and values.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The names of the tensors, in alphabetical order.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// A tensor, with its dimensions in candle's order: the innermost comes last. It keeps the file open.
    ///
    /// # Errors
    /// If the file has no such tensor, or has it in a format that we lack.
    pub fn tensor(&self, name: &str) -> Result<Weight<'static>> {
        let stored =
            self.tensors.get(name).ok_or_else(|| malformed!("tensor {name} is missing"))?;
        stored.clone().map_err(|number| GgufError::UnknownFormat { tensor: name.into(), number })
    }
}
