//! One file's header. candle parses it, and this checks what candle trusts.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Content;

use super::Metadata;

/// Twice the header of the largest vocabularies. candle sees no more of a file than this, since it trusts
/// any length that the rest of the file could hold.
const MAX_HEADER_BYTES: u64 = 32 << 20;
/// The key `general.alignment`, after its length.
const ALIGNMENT_KEY: &[u8] = b"\x11\0\0\0\0\0\0\0general.alignment";

/// ggml's numbers of the formats that candle lacks.
const OTHER_FORMATS: [(&str, &str); 17] = [
    ("16", "IQ2_XXS"),
    ("17", "IQ2_XS"),
    ("18", "IQ3_XXS"),
    ("19", "IQ1_S"),
    ("20", "IQ4_NL"),
    ("21", "IQ3_S"),
    ("22", "IQ2_S"),
    ("23", "IQ4_XS"),
    ("24", "I8"),
    ("25", "I16"),
    ("26", "I32"),
    ("27", "I64"),
    ("28", "F64"),
    ("29", "IQ1_M"),
    ("34", "TQ1_0"),
    ("35", "TQ2_0"),
    ("39", "MXFP4"),
];

pub(super) struct Header {
    pub(super) metadata: Metadata,
    pub(super) tensors: BTreeMap<String, Stored>,
}

/// A tensor that is known to lie inside its file.
pub(super) struct Stored {
    pub(super) dtype: GgmlDType,
    pub(super) dims: Vec<usize>,
    pub(super) bytes: usize,
    path: PathBuf,
    start: u64,
}

impl Stored {
    /// `to` has room for exactly this tensor.
    pub(super) fn read_into(&self, to: &mut [u8]) -> Result<()> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.start))?;
        Ok(file.read_exact(to)?)
    }
}

impl Header {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let file_bytes = file.metadata()?.len();
        let mut start = Vec::new();
        file.take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
        let first_bytes = start[..start.len().min(8)].escape_ascii();
        ensure!(start.starts_with(b"GGUF"), "it is no GGUF file: it begins with \"{first_bytes}\"");
        check_alignment(&start)?;
        let content = Content::read(&mut Cursor::new(start)).map_err(explain)?;

        let mut infos: Vec<_> = content.tensor_infos.into_iter().collect();
        infos.sort_by(|a, b| (a.1.offset, &a.0).cmp(&(b.1.offset, &b.0)));
        let mut tensors = BTreeMap::new();
        let mut end = 0;
        for (name, info) in infos {
            let dtype = info.ggml_dtype;
            let dims = info.shape.into_dims();
            let bytes = size_in_bytes(dtype, &dims).with_context(|| {
                format!("tensor {name} has shape {dims:?}, which is impossible in {dtype:?}")
            })?;
            let start = content.tensor_data_offset.saturating_add(info.offset);
            ensure!(start >= end, "tensor {name} overlaps the one before it");
            end = start.saturating_add(bytes as u64);
            ensure!(
                end <= file_bytes,
                "it is cut short: it has {file_bytes} bytes, and tensor {name} ends at byte {end}"
            );
            tensors.insert(name, Stored { dtype, dims, bytes, path: path.to_owned(), start });
        }
        Ok(Self { metadata: Metadata(content.metadata), tensors })
    }
}

/// candle divides by the alignment, whatever its type and value.
fn check_alignment(header: &[u8]) -> Result<()> {
    const U32: u32 = 4;
    let entries = header.windows(ALIGNMENT_KEY.len() + 8);
    let entries = entries.filter(|entry| entry[0] == ALIGNMENT_KEY[0]);
    for entry in entries.filter_map(|entry| entry.strip_prefix(ALIGNMENT_KEY)) {
        let kind = u32::from_le_bytes(entry[..4].try_into()?);
        let value = u32::from_le_bytes(entry[4..].try_into()?);
        ensure!(kind == U32, "general.alignment has type {kind}, expected U32");
        ensure!(value.is_power_of_two(), "general.alignment is {value}, expected a power of two");
    }
    Ok(())
}

/// `None` unless there are rows, each of whole blocks, and their size fits a number.
fn size_in_bytes(dtype: GgmlDType, dims: &[usize]) -> Option<usize> {
    let elements = dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim))?;
    let is_whole = elements > 0 && dims.last()?.is_multiple_of(dtype.block_size());
    (elements / dtype.block_size()).checked_mul(dtype.type_size()).filter(|_| is_whole)
}

fn explain(error: candle_core::Error) -> Error {
    let message = error.to_string();
    let message = message.lines().next().unwrap_or_default();
    let Some(number) = message.strip_prefix("unknown dtype for tensor ") else {
        return anyhow!("its header is cut short or damaged: {message}");
    };
    let name = OTHER_FORMATS.iter().find(|format| format.0 == number).map_or("unknown", |f| f.1);
    anyhow!(
        "tensor format {number} ({name}) is not implemented: only floats and formats such as Q4_0 and Q4_K are"
    )
}
