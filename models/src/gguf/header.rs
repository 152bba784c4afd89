//! Reads one file's header: its metadata, and where each tensor lies.
//!
//! ```text
//! "GGUF", version, tensor_count, key_count
//! key_count    × (key, type, value)
//! tensor_count × (name, rank, dimensions from the innermost, format, offset)
//! padding to the alignment, and then the tensors' data, from whose start the offsets count
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::GgmlDType;

use super::metadata::{Metadata, Type, Value};

/// Eight times the header of the largest vocabularies.
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// Real files have some dozens of keys, and a few thousand tensors.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 1024;
const MAX_RANK: u32 = 4;
const DEFAULT_ALIGNMENT: usize = 32;

pub struct Header {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, Stored>,
}

/// A tensor that is known to lie inside its file.
#[derive(Clone)]
pub struct Stored {
    pub dtype: GgmlDType,
    pub dims: Vec<usize>,
    pub bytes: usize,
    path: Arc<Path>,
    start: u64,
}

impl Stored {
    /// `to` has room for exactly this tensor.
    pub fn read_into(&self, to: &mut [u8]) -> Result<()> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.start))?;
        Ok(file.read_exact(to)?)
    }

    /// Cuts the tensor along its first dimension, if the lengths add up to that and keep blocks whole.
    pub fn split<const N: usize>(&self, lengths: [usize; N]) -> Option<[Self; N]> {
        let total = lengths.iter().try_fold(0usize, |sum, &length| sum.checked_add(length))?;
        if total != self.dims[0] || !self.bytes.is_multiple_of(total) {
            return None;
        }
        let mut start = self.start;
        Some(lengths.map(|length| {
            let bytes = self.bytes / total * length;
            let dims = [&[length], &self.dims[1..]].concat();
            let part = Self { dims, bytes, start, ..self.clone() };
            start += bytes as u64;
            part
        }))
    }
}

struct Reader {
    file: BufReader<File>,
    position: u64,
    file_bytes: u64,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let file_bytes = file.metadata()?.len();
        let mut reader = Reader { file: BufReader::new(file), position: 0, file_bytes };
        let mut magic = Vec::new();
        reader.append(&mut magic, file_bytes.min(4))?;
        ensure!(
            magic == b"GGUF",
            "it is no GGUF file: it begins with \"{}\"",
            magic.escape_ascii()
        );
        let version = reader.u32()?;
        ensure!(
            matches!(version, 2 | 3),
            "its version is {version}, expected 2 or 3 in little-endian order"
        );
        let tensor_count = reader.count("tensor_count")?;
        let key_count = reader.count("metadata_kv_count")?;

        let mut metadata = Metadata::default();
        for _ in 0..key_count {
            let key = reader.name()?;
            let value = reader.value().with_context(|| key.clone())?;
            ensure!(!metadata.0.contains_key(&key), "it has the key {key} twice");
            metadata.0.insert(key, value);
        }
        let alignment = alignment(&metadata)?;
        let path = Arc::from(path);
        let mut listed = Vec::new();
        for _ in 0..tensor_count {
            let name = reader.name()?;
            let stored = reader.tensor(&path).with_context(|| format!("tensor {name}"))?;
            listed.push((name, stored));
        }

        let data_start = reader.position.next_multiple_of(alignment as u64);
        listed.sort_by_key(|(_, stored)| stored.start);
        let mut tensors = BTreeMap::new();
        let mut end = 0;
        for (name, mut stored) in listed {
            stored.start = data_start.saturating_add(stored.start);
            ensure!(!tensors.contains_key(&name), "it has two tensors named {name}");
            ensure!(stored.start >= end, "tensor {name} overlaps the one before it");
            end = stored.start.saturating_add(stored.bytes as u64);
            ensure!(
                end <= file_bytes,
                "it is cut short: it has {file_bytes} bytes, and tensor {name} ends at byte {end}"
            );
            tensors.insert(name, stored);
        }
        Ok(Self { metadata, tensors })
    }
}

impl Reader {
    /// The length is checked against the file before any memory is taken for it.
    fn append(&mut self, to: &mut Vec<u8>, bytes: u64) -> Result<()> {
        let end = self.position.saturating_add(bytes);
        let file_bytes = self.file_bytes;
        ensure!(
            end <= file_bytes,
            "its header is cut short or damaged: it needs {end} bytes of {file_bytes}"
        );
        ensure!(end <= MAX_HEADER_BYTES, "its header has more than {MAX_HEADER_BYTES} bytes");
        let start = to.len();
        to.resize(start + bytes as usize, 0);
        self.position = end;
        Ok(self.file.read_exact(&mut to[start..])?)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = Vec::new();
        self.append(&mut bytes, N as u64)?;
        Ok(bytes[..].try_into()?)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, field: &str) -> Result<u64> {
        let count = self.u64()?;
        ensure!(count <= MAX_ENTRIES, "its {field} is {count}, expected at most {MAX_ENTRIES}");
        Ok(count)
    }

    /// A key or a tensor's name. Messages quote it, so all but printable ASCII is escaped here.
    fn name(&mut self) -> Result<String> {
        let length = self.u64()?;
        ensure!(length <= MAX_NAME_BYTES, "its header is damaged: a name has {length} bytes");
        let mut name = Vec::new();
        self.append(&mut name, length)?;
        Ok(name.escape_ascii().to_string())
    }

    fn kind(&mut self) -> Result<Type> {
        let number = self.u32()?;
        Type::from_number(number)
            .with_context(|| format!("its header is damaged: no type has the number {number}"))
    }

    fn value(&mut self) -> Result<Value> {
        let outer = self.kind()?;
        let is_list = outer == Type::List;
        let (kind, count) = if is_list { (self.kind()?, self.u64()?) } else { (outer, 1) };
        ensure!(kind != Type::List, "a list of lists is not implemented");
        let mut bytes = Vec::new();
        if let Some(size) = kind.size() {
            self.append(&mut bytes, count.saturating_mul(size as u64))?;
        } else {
            for _ in 0..count {
                let length = self.u64()?;
                bytes.extend(length.to_le_bytes());
                self.append(&mut bytes, length)?;
            }
            bytes.shrink_to_fit();
        }
        Ok(Value { kind, is_list, count: count as usize, bytes })
    }

    /// The tensor's start is still its offset in the data.
    fn tensor(&mut self, path: &Arc<Path>) -> Result<Stored> {
        let rank = self.u32()?;
        ensure!(rank <= MAX_RANK, "it has {rank} dimensions, expected at most {MAX_RANK}");
        let mut dims = Vec::new();
        for _ in 0..rank {
            dims.insert(0, self.u64()?.try_into()?);
        }
        let dtype = format(self.u32()?)?;
        let bytes = size_in_bytes(dtype, &dims)
            .with_context(|| format!("it has shape {dims:?}, which is impossible in {dtype:?}"))?;
        Ok(Stored { dtype, dims, bytes, path: path.clone(), start: self.u64()? })
    }
}

fn alignment(metadata: &Metadata) -> Result<usize> {
    const KEY: &str = "general.alignment";
    if let Some(value) = metadata.0.get(KEY) {
        ensure!(value.kind == Type::U32, "{KEY} has type {}, expected U32", value.kind as u32);
    }
    let alignment = metadata.find(KEY)?.unwrap_or(DEFAULT_ALIGNMENT);
    ensure!(alignment.is_power_of_two(), "{KEY} is {alignment}, expected a power of two");
    Ok(alignment)
}

/// The format with one of ggml's numbers.
fn format(number: u32) -> Result<GgmlDType> {
    use GgmlDType::*;
    const IMPLEMENTED: [(u32, GgmlDType); 15] = [
        (0, F32),
        (1, F16),
        (2, Q4_0),
        (3, Q4_1),
        (6, Q5_0),
        (7, Q5_1),
        (8, Q8_0),
        (9, Q8_1),
        (10, Q2K),
        (11, Q3K),
        (12, Q4K),
        (13, Q5K),
        (14, Q6K),
        (15, Q8K),
        (30, BF16),
    ];
    const OTHERS: [(u32, &str); 17] = [
        (16, "IQ2_XXS"),
        (17, "IQ2_XS"),
        (18, "IQ3_XXS"),
        (19, "IQ1_S"),
        (20, "IQ4_NL"),
        (21, "IQ3_S"),
        (22, "IQ2_S"),
        (23, "IQ4_XS"),
        (24, "I8"),
        (25, "I16"),
        (26, "I32"),
        (27, "I64"),
        (28, "F64"),
        (29, "IQ1_M"),
        (34, "TQ1_0"),
        (35, "TQ2_0"),
        (39, "MXFP4"),
    ];
    if let Some((_, dtype)) = IMPLEMENTED.into_iter().find(|format| format.0 == number) {
        return Ok(dtype);
    }
    let name = OTHERS.iter().find(|format| format.0 == number).map_or("unknown", |format| format.1);
    bail!(
        "format {number} ({name}) is not implemented: only floats and formats such as Q4_0 and Q4_K are"
    )
}

/// `None` unless there are rows, each of whole blocks, and their size fits a number.
fn size_in_bytes(dtype: GgmlDType, dims: &[usize]) -> Option<usize> {
    let elements = dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim))?;
    let is_whole = elements > 0 && dims.last()?.is_multiple_of(dtype.block_size());
    (elements / dtype.block_size()).checked_mul(dtype.type_size()).filter(|_| is_whole)
}
