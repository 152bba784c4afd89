//! A tensor in one of ggml's formats, whose bytes are in memory or still in a file.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Result, Tensor, WithDType};
use half::{bf16, f16};

use super::Format;
use super::ggml::SuperBlock;
use crate::backend::cpu::{distribute, zeroed};
use crate::error::Check;

/// Dequantizing reads about this many weights at a time.
const PIECE: usize = 1 << 18;

/// A tensor in one of ggml's [formats](Format): a matrix `[outputs, inputs]`, a stack of them, or a vector.
///
/// It is on no device, and clones share its bytes.
///
/// ```
/// use candle_core::Device;
/// use candle_decode::weights::{Format, Weight};
///
/// // Two experts of one row. An MXFP4 block is an exponent, and 32 codes of 4 bits.
/// let bytes = [[127; 1].as_slice(), &[0x22; 16], &[128], &[0xdd; 16]].concat();
/// let experts = Weight::new(Format::MXFP4, &[2, 1, 32], bytes)?;
/// assert_eq!(experts.get(1)?.dequantize(&Device::Cpu)?.to_vec2::<f32>()?, [[-6.; 32]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Weight<'a> {
    format: Format,
    dims: Vec<usize>,
    source: Source<'a>,
    /// Where the weight's bytes begin in the source, which is known to hold all of them.
    start: u64,
}

#[derive(Clone)]
enum Source<'a> {
    Memory(Arc<Cow<'a, [u8]>>),
    File(Arc<Mutex<File>>),
}

/// The size of a tensor, if it has rows of whole blocks, and no product of its dimensions overflows.
pub(super) fn size_in_bytes(format: Format, dims: &[usize]) -> Option<usize> {
    let (&inputs, outer) = dims.split_last()?;
    let mut nonzero = dims.iter().filter(|&&dim| dim > 0);
    nonzero.try_fold(1isize, |count, &dim| count.checked_mul(dim.try_into().ok()?))?;
    let blocks = Some(inputs / format.block_size())
        .filter(|_| inputs.is_multiple_of(format.block_size()))?;
    blocks.checked_mul(format.block_bytes())?.checked_mul(outer.iter().product())
}

impl<'a> Weight<'a> {
    /// A weight of these dimensions, of which the last runs along a row. `bytes` has the rows end to end, each
    /// as ggml's blocks.
    ///
    /// # Errors
    /// If a row is no whole number of blocks, or `bytes` has another length than the shape needs.
    pub fn new(format: Format, dims: &[usize], bytes: impl Into<Cow<'a, [u8]>>) -> Result<Self> {
        Self::checked(Check("Weight::new"), "dims", format, dims, bytes.into())
    }

    /// The weight of a `QTensor`. It borrows the bytes of one on the CPU, and copies those of one on a GPU.
    ///
    /// # Errors
    /// If the tensor's shape does not match its bytes.
    pub fn from_qtensor(tensor: &'a QTensor) -> Result<Self> {
        Self::from_qtensor_as(Check("Weight::from_qtensor"), "tensor", tensor)
    }

    pub(crate) fn from_qtensor_as(
        check: Check,
        argument: &str,
        tensor: &'a QTensor,
    ) -> Result<Self> {
        // candle cannot read an empty tensor back from a GPU.
        let bytes =
            if tensor.storage_size_in_bytes() == 0 { Cow::default() } else { tensor.data()? };
        Self::checked(check, argument, tensor.dtype().into(), tensor.shape().dims(), bytes)
    }

    fn checked(
        check: Check,
        argument: &str,
        format: Format,
        dims: &[usize],
        bytes: Cow<'a, [u8]>,
    ) -> Result<Self> {
        if size_in_bytes(format, dims) != Some(bytes.len()) {
            let (len, block) = (bytes.len(), format.block_size());
            let expected = format_args!(
                "one that matches its {len} bytes of {format:?}, with rows in blocks of {block}"
            );
            return Err(check.refusal(argument, format_args!("has shape {dims:?}"), expected));
        }
        Ok(Self { format, dims: dims.to_vec(), source: Source::Memory(bytes.into()), start: 0 })
    }

    /// The caller has checked that the file holds a tensor of this shape from `start` on.
    pub(super) fn in_file(
        format: Format,
        dims: Vec<usize>,
        file: Arc<Mutex<File>>,
        start: u64,
    ) -> Self {
        Self { format, dims, source: Source::File(file), start }
    }

    /// How the weight is stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The dimensions, of which the last runs along a row.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The size of the weight in its format.
    pub fn size_in_bytes(&self) -> usize {
        self.row_count() * self.row_bytes()
    }

    /// One entry along the first dimension, such as one expert's matrix. Nothing is copied.
    ///
    /// # Errors
    /// If the weight is a vector, or has no such entry.
    pub fn get(&self, index: usize) -> Result<Self> {
        const CHECK: Check = Check("Weight::get");
        CHECK.value(self.dims.len() > 1, "self", &self.dims, "two dimensions or more")?;
        CHECK.value(
            index < self.dims[0],
            "index",
            index,
            format_args!("less than {}", self.dims[0]),
        )?;
        let mut entry = self.narrow(index, 1)?;
        entry.dims.remove(0);
        Ok(entry)
    }

    /// `len` entries along the first dimension, such as the queries of a fused projection. Nothing is copied.
    ///
    /// # Errors
    /// If they pass the weight's end, or would cut one of a vector's blocks.
    pub fn narrow(&self, start: usize, len: usize) -> Result<Self> {
        const CHECK: Check = Check("Weight::narrow");
        let entries = self.dims[0];
        let fits = start.checked_add(len).is_some_and(|end| end <= entries);
        CHECK.value(
            fits,
            "(start, len)",
            (start, len),
            format_args!("a range within {entries} entries"),
        )?;
        let with_first = |dim| [&[dim], &self.dims[1..]].concat();
        let [skipped, kept] = [start, len].map(|dim| size_in_bytes(self.format, &with_first(dim)));
        let expected = format_args!("whole blocks of {}", self.format.block_size());
        CHECK.value(skipped.and(kept).is_some(), "(start, len)", (start, len), expected)?;
        Ok(Self {
            dims: with_first(len),
            start: self.start + skipped.unwrap_or(0) as u64,
            ..self.clone()
        })
    }

    /// The weight in F32, with the bits that ggml's own dequantization gives.
    ///
    /// # Errors
    /// If its file cannot be read, or memory is short.
    pub fn dequantize(&self, device: &Device) -> Result<Tensor> {
        const CHECK: Check = Check("Weight::dequantize");
        let Some(encoding) = self.format.encoding() else {
            return self.floats(CHECK)?.to_dtype(DType::F32)?.to_device(device);
        };
        let inputs = self.inputs();
        let mut values = self.zeroed::<f32>(CHECK, self.row_count() * inputs)?;
        let rows_at_once = PIECE.div_ceil(inputs.max(1));
        let work = size_of_val(&values[..]);
        distribute(
            values.chunks_mut(rows_at_once * inputs.max(1)).enumerate(),
            work,
            |(piece, out)| {
                let first_row = piece * rows_at_once;
                let bytes = self.rows(first_row..first_row + out.len() / inputs)?;
                let mut block = SuperBlock::ZERO;
                for (bytes, out) in
                    bytes.chunks(encoding.ggml_bytes).zip(out.chunks_mut(encoding.super_block))
                {
                    block.read(encoding.format, bytes);
                    block.dequantize(encoding, out);
                }
                Ok(())
            },
        )?;
        Tensor::from_vec(values, &self.dims[..], device)
    }

    /// A weight of floats in its own dtype, and a quantized one in F32.
    ///
    /// # Errors
    /// As [`Weight::dequantize`].
    pub fn to_tensor(&self, device: &Device) -> Result<Tensor> {
        self.floats(Check("Weight::to_tensor"))?.to_device(device)
    }

    /// [`Weight::to_tensor`] on the CPU. Floats are read straight into the tensor's storage.
    fn floats(&self, check: Check) -> Result<Tensor> {
        fn read<T: WithDType + bytemuck::Pod>(weight: &Weight<'_>, check: Check) -> Result<Tensor> {
            let mut values = weight.zeroed::<T>(check, weight.row_count() * weight.inputs())?;
            weight.copy_to(bytemuck::cast_slice_mut(&mut values))?;
            Tensor::from_vec(values, weight.dims(), &Device::Cpu)
        }
        match self.format {
            Format::F32 => read::<f32>(self, check),
            Format::F16 => read::<f16>(self, check),
            Format::BF16 => read::<bf16>(self, check),
            _ => self.dequantize(&Device::Cpu),
        }
    }

    /// Copies the weight's bytes to `out`, which has exactly [their size](Self::size_in_bytes).
    ///
    /// # Errors
    /// If `out` has another length, or the weight's file cannot be read.
    pub fn copy_to(&self, out: &mut [u8]) -> Result<()> {
        let size = self.size_in_bytes();
        Check("Weight::copy_to").value(out.len() == size, "out.len()", out.len(), size)?;
        self.read(self.start, out)
    }

    /// The bytes of some rows, counted through all dimensions but the last. Packing a weight a few rows at a
    /// time never holds a second copy of it.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        assert!(rows.end <= self.row_count());
        let start = self.start + (rows.start * self.row_bytes()) as u64;
        let len = rows.len() * self.row_bytes();
        if let Source::Memory(bytes) = &self.source {
            return Ok(bytes[start as usize..][..len].into());
        }
        let mut bytes = self.zeroed(Check("Weight"), len)?;
        self.read(start, &mut bytes)?;
        Ok(bytes.into())
    }

    fn read(&self, start: u64, out: &mut [u8]) -> Result<()> {
        match &self.source {
            Source::Memory(bytes) => out.copy_from_slice(&bytes[start as usize..][..out.len()]),
            Source::File(file) => {
                // Every read seeks first, so a panic cannot leave the file in a wrong state.
                let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
                file.seek(SeekFrom::Start(start))?;
                file.read_exact(out)?;
            }
        }
        Ok(())
    }

    fn zeroed<T: bytemuck::Zeroable>(&self, check: Check, len: usize) -> Result<Vec<T>> {
        zeroed(len).ok_or_else(|| {
            check.refusal(
                "self",
                format_args!("has shape {:?}", self.dims),
                "one that fits in memory",
            )
        })
    }

    fn inputs(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    fn row_count(&self) -> usize {
        self.dims[..self.dims.len() - 1].iter().product()
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.inputs() / self.format.block_size() * self.format.block_bytes()
    }
}

impl fmt::Debug for Weight<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weight[{:?}; {:?}]", self.dims, self.format)
    }
}

impl From<GgmlDType> for Format {
    fn from(dtype: GgmlDType) -> Self {
        match dtype {
            GgmlDType::F32 => Self::F32,
            GgmlDType::F16 => Self::F16,
            GgmlDType::BF16 => Self::BF16,
            GgmlDType::Q4_0 => Self::Q4_0,
            GgmlDType::Q4_1 => Self::Q4_1,
            GgmlDType::Q5_0 => Self::Q5_0,
            GgmlDType::Q5_1 => Self::Q5_1,
            GgmlDType::Q8_0 => Self::Q8_0,
            GgmlDType::Q8_1 => Self::Q8_1,
            GgmlDType::Q2K => Self::Q2_K,
            GgmlDType::Q3K => Self::Q3_K,
            GgmlDType::Q4K => Self::Q4_K,
            GgmlDType::Q5K => Self::Q5_K,
            GgmlDType::Q6K => Self::Q6_K,
            GgmlDType::Q8K => Self::Q8_K,
        }
    }
}
