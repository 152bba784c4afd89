//! Repacks a quantized weight from ggml's blocks into the tiles that [`super::format`] draws, and
//! dequantizes single rows for embeddings. Packing is parallel, with one tile per task.

use candle_core::Result;
use half::f16;

use super::format::{
    CODE_LINE_BYTES, FORMATS, Format, FormatId, FormatKernel, Scale, SubScales, TILE_OUTPUTS,
};
use super::ggml::SuperBlock;
use crate::backend::cpu::{distribute, zeroed};
use crate::error::Check;
use crate::simd::integers::{BLOCK, QUADS};

const CACHE_LINE: usize = 64;

/// A quantized weight in tiles, with its bias. It is the only copy of the weight that the layer
/// keeps on the CPU. The last tile is padded with rows of zeros.
pub(crate) struct Weights {
    format: FormatId,
    outputs: usize,
    inputs: usize,
    /// The tiles, which begin at the first cache-line boundary in this buffer. The buffer is not
    /// itself aligned, because the allocator would then zero it eagerly, instead of leaving that to
    /// the operating system as each memory page is first written.
    bytes: Vec<u8>,
    /// The bias, padded with zeros to whole tiles. It is empty if the layer has no bias.
    bias: Vec<f32>,
}

impl Weights {
    /// Repacks `blocks`, the bytes of a `QTensor` of shape `[outputs, inputs]` in `format`. `bias`
    /// is empty or has `outputs` elements.
    pub(super) fn pack(
        check: Check,
        format: FormatId,
        [outputs, inputs]: [usize; 2],
        blocks: &[u8],
        mut bias: Vec<f32>,
    ) -> Result<Self> {
        if !bias.is_empty() {
            bias.resize(outputs.next_multiple_of(TILE_OUTPUTS), 0.0);
        }
        let mut weights = Self { format, outputs, inputs, bytes: Vec::new(), bias };
        let tile_bytes = weights.tile_bytes();
        let len = weights.tiles().saturating_mul(tile_bytes);
        weights.bytes = zeroed(len.saturating_add(CACHE_LINE)).ok_or_else(|| {
            check.refusal("weight", format_args!("needs {len} bytes"), "one that fits in memory")
        })?;
        if len > 0 {
            let start = weights.start();
            let tiles = weights.bytes[start..][..len].chunks_mut(tile_bytes);
            let row_bytes = blocks.len() / outputs;
            distribute(tiles.zip(blocks.chunks(TILE_OUTPUTS * row_bytes)), len, |(tile, rows)| {
                format.run(PackTile { tile, rows, row_bytes });
                Ok(())
            })?;
        }
        Ok(weights)
    }

    pub(super) fn format(&self) -> FormatId {
        self.format
    }

    pub(super) fn outputs(&self) -> usize {
        self.outputs
    }

    pub(super) fn inputs(&self) -> usize {
        self.inputs
    }

    pub(super) fn tiles(&self) -> usize {
        self.outputs.div_ceil(TILE_OUTPUTS)
    }

    pub(super) fn tile_bytes(&self) -> usize {
        let format = self.format.get();
        (self.inputs / format.super_block).saturating_mul(format.bytes())
    }

    /// The offset of the first tile in `bytes`.
    fn start(&self) -> usize {
        self.bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE
    }

    pub(super) fn tile(&self, index: usize) -> &[u8] {
        let len = self.tile_bytes();
        &self.bytes[self.start() + index * len..][..len]
    }

    /// The bias of a tile's rows, which is zero if the layer has none.
    pub(super) fn bias(&self, tile: usize) -> [f32; TILE_OUTPUTS] {
        let (tiles, _) = self.bias.as_chunks();
        tiles.get(tile).copied().unwrap_or([0.0; TILE_OUTPUTS])
    }

    /// Fills `out` with the values that candle's `dequantize` gives for this row.
    pub(super) fn dequantize_row(&self, row: usize, out: &mut [f32]) {
        self.format.run(DequantizeRow {
            tile: self.tile(row / TILE_OUTPUTS),
            row: row % TILE_OUTPUTS,
            out,
        });
    }
}

/// Repacks the rows of one tile.
struct PackTile<'a> {
    /// The tile to fill, which starts out as zeros.
    tile: &'a mut [u8],
    /// Up to [`TILE_OUTPUTS`] rows of ggml's blocks.
    rows: &'a [u8],
    row_bytes: usize,
}

impl FormatKernel for PackTile<'_> {
    type Output = ();

    fn run<const FORMAT: usize>(self) {
        let format = const { FORMATS[FORMAT] };
        let block_bytes = format.dtype.type_size();
        let mut block = SuperBlock::ZERO;
        for (index, packed) in self.tile.chunks_exact_mut(format.bytes()).enumerate() {
            for (row, blocks) in self.rows.chunks_exact(self.row_bytes).enumerate() {
                block.read(format.dtype, &blocks[index * block_bytes..][..block_bytes]);
                pack_scales(format, &block, packed, row);
                pack_codes(format, &block, packed, row);
            }
        }
    }
}

/// Writes the scales and minimums of `block` to `row` of `packed`, which is a tile's super-block.
#[inline(always)]
fn pack_scales(format: Format, block: &SuperBlock, packed: &mut [u8], row: usize) {
    let size = format.scale_bytes();
    packed[row * size..][..size].copy_from_slice(&block.scale[..size]);
    if format.has_min {
        packed[format.min_offset() + 2 * row..][..2].copy_from_slice(&block.min.to_ne_bytes());
    }
    for sub_block in 0..format.sub_blocks() {
        if format.sub_scales != SubScales::None {
            packed[format.sub_scale_offset(sub_block) + row] = block.sub_scales[sub_block];
        }
        if format.sub_scales == SubScales::Bytes && format.has_min {
            packed[format.sub_min_offset(sub_block) + row] = block.sub_mins[sub_block];
        }
    }
}

/// Cuts the codes of `block` into planes, and writes them to `row` of `packed`, which is a tile's
/// super-block.
#[inline(always)]
fn pack_codes(format: Format, block: &SuperBlock, packed: &mut [u8], row: usize) {
    let (quads, _) = block.codes.as_chunks::<4>();
    for index in 0..format.blocks() {
        // This row has one `u32` in each of the block's lines, of which there are at most 8.
        let mut row_lines = [0; 8];
        for plane in 0..format.planes.len() {
            for quad in 0..QUADS {
                let place = format.place(plane, quad);
                let codes = u32::from_le_bytes(quads[index * QUADS + quad]);
                row_lines[place.line] |= (codes & place.mask) >> place.code_bit << place.stored_bit;
            }
        }
        for (line, stored) in row_lines[..format.bits() as usize].iter().enumerate() {
            let start = format.codes_offset(index) + line * CODE_LINE_BYTES + 4 * row;
            packed[start..][..4].copy_from_slice(&stored.to_le_bytes());
        }
    }
}

/// Dequantizes one row of a tile into `out`.
struct DequantizeRow<'a> {
    tile: &'a [u8],
    /// The index of the row within the tile.
    row: usize,
    out: &'a mut [f32],
}

impl FormatKernel for DequantizeRow<'_> {
    type Output = ();

    fn run<const FORMAT: usize>(self) {
        let format = const { FORMATS[FORMAT] };
        for (index, out) in self.out.chunks_exact_mut(BLOCK).enumerate() {
            let packed = &self.tile[index / format.blocks() * format.bytes()..];
            let block = index % format.blocks();
            let codes = codes_of(format, packed, block, self.row);
            for start in (0..BLOCK).step_by(format.sub_block) {
                let sub_block = (block * BLOCK + start) / format.sub_block;
                let [scale, min] = scale_and_min_of(format, packed, sub_block, self.row);
                for at in start..start + format.sub_block {
                    out[at] = scale * (i32::from(codes[at]) - format.zero_point) as f32 - min;
                }
            }
        }
    }
}

/// Reassembles one row's codes for one block from their planes. `packed` starts at the block's
/// super-block.
#[inline(always)]
fn codes_of(format: Format, packed: &[u8], block: usize, row: usize) -> [u8; BLOCK] {
    let mut quads = [0; QUADS];
    for plane in 0..format.planes.len() {
        for (quad, codes) in quads.iter_mut().enumerate() {
            let place = format.place(plane, quad);
            let start = format.codes_offset(block) + place.line * CODE_LINE_BYTES + 4 * row;
            let stored = u32::from_le_bytes(read(packed, start));
            *codes |= stored >> place.stored_bit << place.code_bit & place.mask;
        }
    }
    bytemuck::cast(quads.map(u32::to_le_bytes))
}

/// Returns `[scale × sub_scale, min × sub_min]` for one sub-block of one row. `packed` starts at
/// the sub-block's super-block.
#[inline(always)]
fn scale_and_min_of(format: Format, packed: &[u8], sub_block: usize, row: usize) -> [f32; 2] {
    let read_f16 = |start| f16::from_ne_bytes(read(packed, start + 2 * row)).to_f32();
    let scale = match format.scale {
        Scale::F16 => read_f16(0),
        Scale::F32 => f32::from_ne_bytes(read(packed, 4 * row)),
    };
    let byte = |start| packed[start + row];
    let (sub_scale, sub_min) = match format.sub_scales {
        SubScales::None => (1, 1),
        SubScales::Bytes => {
            (byte(format.sub_scale_offset(sub_block)), byte(format.sub_min_offset(sub_block)))
        }
        SubScales::Nibbles => {
            let both = byte(format.sub_scale_offset(sub_block));
            (both & 15, both >> 4)
        }
    };
    let min = if format.has_min { read_f16(format.min_offset()) * f32::from(sub_min) } else { 0.0 };
    [scale * f32::from(sub_scale.cast_signed()), min]
}

#[inline(always)]
fn read<T: bytemuck::Pod>(bytes: &[u8], start: usize) -> T {
    bytemuck::pod_read_unaligned(&bytes[start..][..size_of::<T>()])
}
