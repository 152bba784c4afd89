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
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::error::{Result, malformed, require};
use super::metadata::{Metadata, Type, Value};
use crate::weights::weight::size_in_bytes;
use crate::weights::{Format, Weight};

/// Eight times the header of the largest vocabularies.
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// Real files have some dozens of keys, and a few thousand tensors.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 1024;
const MAX_RANK: u32 = 4;
const DEFAULT_ALIGNMENT: usize = 32;

pub(super) struct Header {
    pub(super) metadata: Metadata,
    pub(super) tensors: BTreeMap<String, Stored>,
}

/// A tensor that is known to lie inside its file, or else the number of its unknown format.
pub(super) type Stored = std::result::Result<Weight<'static>, u32>;

/// A tensor as the header lists it.
struct Listed {
    name: String,
    dims: Vec<usize>,
    format_number: u32,
    offset: u64,
}

struct Reader {
    file: BufReader<File>,
    position: u64,
    file_bytes: u64,
}

impl Header {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let file_bytes = file.metadata()?.len();
        let mut reader = Reader { file: BufReader::new(file), position: 0, file_bytes };
        let mut magic = Vec::new();
        reader.append(&mut magic, file_bytes.min(4))?;
        require!(
            magic == b"GGUF",
            "it is no GGUF file: it begins with \"{}\"",
            magic.escape_ascii()
        );
        let version = reader.u32()?;
        require!(
            matches!(version, 2 | 3),
            "its version is {version}, expected 2 or 3 in little-endian order"
        );
        let tensor_count = reader.count("tensor_count")?;
        let key_count = reader.count("metadata_kv_count")?;

        let mut metadata = Metadata::default();
        for _ in 0..key_count {
            let key = reader.name()?;
            let value = reader.value().map_err(|error| error.within(&key))?;
            require!(!metadata.0.contains_key(&key), "it has the key {key} twice");
            metadata.0.insert(key, value);
        }
        let alignment = alignment(&metadata)?;
        let mut listed = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;

        let data_start = reader.position.next_multiple_of(alignment as u64);
        let file = Arc::new(Mutex::new(reader.file.into_inner()));
        listed.sort_by_key(|tensor| tensor.offset);
        let mut tensors = BTreeMap::new();
        let mut end = 0;
        for Listed { name, dims, format_number, offset } in listed {
            require!(!tensors.contains_key(&name), "it has two tensors named {name}");
            let Some(format) = Format::all().find(|format| format.gguf_number() == format_number)
            else {
                tensors.insert(name, Err(format_number));
                continue;
            };
            let bytes = size_in_bytes(format, &dims).filter(|&bytes| bytes > 0);
            let bytes = bytes.ok_or_else(|| {
                malformed!("tensor {name} has shape {dims:?}, which is impossible in {format:?}")
            })?;
            let start = data_start.saturating_add(offset);
            require!(start >= end, "tensor {name} overlaps the one before it");
            end = start.saturating_add(bytes as u64);
            require!(
                end <= file_bytes,
                "it is cut short: it has {file_bytes} bytes, and tensor {name} ends at byte {end}"
            );
            tensors.insert(name, Ok(Weight::in_file(format, dims, file.clone(), start)));
        }
        Ok(Self { metadata, tensors })
    }
}

impl Reader {
    /// The length is checked against the file before any memory is taken for it.
    fn append(&mut self, to: &mut Vec<u8>, bytes: u64) -> Result<()> {
        let end = self.position.saturating_add(bytes);
        let file_bytes = self.file_bytes;
        require!(
            end <= file_bytes,
            "its header is cut short or damaged: it needs {end} bytes of {file_bytes}"
        );
        require!(end <= MAX_HEADER_BYTES, "its header has more than {MAX_HEADER_BYTES} bytes");
        let start = to.len();
        to.resize(start + bytes as usize, 0);
        self.position = end;
        Ok(self.file.read_exact(&mut to[start..])?)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = Vec::new();
        self.append(&mut bytes, N as u64)?;
        Ok(std::array::from_fn(|at| bytes[at]))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, field: &str) -> Result<u64> {
        let count = self.u64()?;
        require!(count <= MAX_ENTRIES, "its {field} is {count}, expected at most {MAX_ENTRIES}");
        Ok(count)
    }

    /// A key or a tensor's name. Messages quote it, so all but printable ASCII is escaped here.
    fn name(&mut self) -> Result<String> {
        let length = self.u64()?;
        require!(length <= MAX_NAME_BYTES, "its header is damaged: a name has {length} bytes");
        let mut name = Vec::new();
        self.append(&mut name, length)?;
        Ok(name.escape_ascii().to_string())
    }

    fn kind(&mut self) -> Result<Type> {
        let number = self.u32()?;
        Type::from_number(number)
            .ok_or_else(|| malformed!("its header is damaged: no type has the number {number}"))
    }

    fn value(&mut self) -> Result<Value> {
        let outer = self.kind()?;
        let is_list = outer == Type::List;
        let (kind, count) = if is_list { (self.kind()?, self.u64()?) } else { (outer, 1) };
        require!(kind != Type::List, "a list of lists is not implemented");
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

    fn tensor(&mut self) -> Result<Listed> {
        let name = self.name()?;
        let rank = self.u32()?;
        require!(
            rank <= MAX_RANK,
            "tensor {name} has {rank} dimensions, expected at most {MAX_RANK}"
        );
        let mut dims = Vec::new();
        for _ in 0..rank {
            dims.insert(0, self.u64()?.try_into().unwrap_or(usize::MAX));
        }
        Ok(Listed { name, dims, format_number: self.u32()?, offset: self.u64()? })
    }
}

fn alignment(metadata: &Metadata) -> Result<usize> {
    const KEY: &str = "general.alignment";
    if let Some(value) = metadata.0.get(KEY) {
        require!(value.kind == Type::U32, "{KEY} has type {}, expected U32", value.kind as u32);
    }
    let alignment = metadata.find(KEY)?.unwrap_or(DEFAULT_ALIGNMENT);
    require!(alignment.is_power_of_two(), "{KEY} is {alignment}, expected a power of two");
    Ok(alignment)
}
