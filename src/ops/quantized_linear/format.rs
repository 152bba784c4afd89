//! The table of weight formats, and how the CPU stores each.
//!
//! In every format, a weight is
//!
//! ```text
//! scale × sub_scale × (code − zero_point) − min × sub_min
//! ```
//!
//! where a format may lack the zero point, the minimum or the two factors of a sub-block. A super-block is
//! what ggml calls a block: 32 or 256 inputs that share `scale` and `min`.
//!
//! A tile is [`TILE_OUTPUTS`] rows of the weight, and holds their super-blocks in the order of the inputs. Each
//! field of a super-block has the values of all rows side by side, so that a vector has one row in each
//! lane and no product ends in a sum across lanes:
//!
//! ```text
//! [ scale × 32 | min × 32 | (sub_scale × 32) per sub-block | (sub_min × 32) per sub-block | codes per block ]
//! ```
//!
//! The codes of a block are `bits` lines of 32 words. They are cut into planes of 8, 4, 2 or 1 bits, lowest
//! first, and a plane of `w` bits takes `w` lines. Quad `q` lies in line `q % w` of each plane, at bit
//! `q / w × w` of the word's four bytes. A shift and a mask therefore give a vector of quads.

use candle_core::quantized::GgmlDType;

use crate::simd::integers::BLOCK;

/// The outputs of one tile.
pub(super) const TILE_OUTPUTS: usize = 32;
/// The bytes of one line of codes.
pub(super) const LINE: usize = 4 * TILE_OUTPUTS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scale {
    F16,
    F32,
}

/// How the factors of sub-blocks are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SubScales {
    None,
    /// Each is a signed byte.
    Bytes,
    /// One byte has `sub_scale` in its low half and `sub_min` in its high half.
    Nibbles,
}

#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) dtype: GgmlDType,
    /// The widths of a code's planes.
    pub(super) planes: &'static [u32],
    /// Zero, or a power of two.
    pub(super) zero_point: i32,
    pub(super) super_block: usize,
    /// A block, or half of one.
    pub(super) sub_block: usize,
    pub(super) scale: Scale,
    pub(super) has_min: bool,
    pub(super) sub_scales: SubScales,
}

#[rustfmt::skip]
pub(super) const FORMATS: [Format; 12] = {
    use GgmlDType::{Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0, Q8_1, Q8K};
    use Scale::{F16, F32};
    use SubScales::{Bytes, Nibbles, None};
    macro_rules! table {
        ($($dtype:ident $planes:tt $zero_point:tt $super_block:tt $sub_block:tt $scale:ident $has_min:tt $sub_scales:ident;)*) => {
            [$(Format {
                dtype: $dtype, planes: &$planes, zero_point: $zero_point, super_block: $super_block,
                sub_block: $sub_block, scale: $scale, has_min: $has_min, sub_scales: $sub_scales,
            }),*]
        };
    }
    table! {
    //        planes  zero  super-  sub-   scale  min    sub-scales
    //                point block   block
        Q4_0  [4]     8     32      32     F16    false  None;
        Q4_1  [4]     0     32      32     F16    true   None;
        Q5_0  [4, 1]  16    32      32     F16    false  None;
        Q5_1  [4, 1]  0     32      32     F16    true   None;
        Q8_0  [8]     128   32      32     F16    false  None;
        Q8_1  [8]     128   32      32     F16    false  None;
        Q2K   [2]     0     256     16     F16    true   Nibbles;
        Q3K   [2, 1]  4     256     16     F16    false  Bytes;
        Q4K   [4]     0     256     32     F16    true   Bytes;
        Q5K   [4, 1]  0     256     32     F16    true   Bytes;
        Q6K   [4, 2]  32    256     16     F16    false  Bytes;
        Q8K   [8]     128   256     32     F32    false  None;
    }
};

/// A row of [`FORMATS`].
#[derive(Clone, Copy)]
pub(super) struct FormatId(usize);

/// Code that is compiled for each format.
pub(super) trait FormatKernel {
    type Output;
    /// `FORMAT` is an index into [`FORMATS`].
    fn run<const FORMAT: usize>(self) -> Self::Output;
}

impl FormatId {
    /// `None` for the float dtypes, which are not quantized.
    pub(super) fn of(dtype: GgmlDType) -> Option<Self> {
        FORMATS.iter().position(|format| format.dtype == dtype).map(Self)
    }

    pub(super) fn get(self) -> Format {
        FORMATS[self.0]
    }

    #[inline(always)]
    pub(super) fn run<K: FormatKernel>(self, kernel: K) -> K::Output {
        macro_rules! kernels {
            ($($index:literal)*) => { [$(K::run::<$index>),*] };
        }
        let kernels: [fn(K) -> K::Output; FORMATS.len()] = kernels!(0 1 2 3 4 5 6 7 8 9 10 11);
        kernels[self.0](kernel)
    }
}

/// Offsets are in bytes from the start of a tile's super-block.
impl Format {
    #[inline(always)]
    pub(super) const fn bits(self) -> u32 {
        self.planes[0] + if self.planes.len() > 1 { self.planes[1] } else { 0 }
    }

    #[inline(always)]
    pub(super) const fn blocks(self) -> usize {
        self.super_block / BLOCK
    }

    #[inline(always)]
    pub(super) const fn sub_blocks(self) -> usize {
        self.super_block / self.sub_block
    }

    #[inline(always)]
    pub(super) const fn scale_bytes(self) -> usize {
        match self.scale {
            Scale::F16 => 2,
            Scale::F32 => 4,
        }
    }

    #[inline(always)]
    pub(super) const fn min_offset(self) -> usize {
        TILE_OUTPUTS * self.scale_bytes()
    }

    #[inline(always)]
    pub(super) const fn sub_scale_offset(self, sub_block: usize) -> usize {
        self.min_offset() + TILE_OUTPUTS * (2 * self.has_min as usize + sub_block)
    }

    #[inline(always)]
    pub(super) const fn sub_min_offset(self, sub_block: usize) -> usize {
        self.sub_scale_offset(self.sub_blocks() + sub_block)
    }

    #[inline(always)]
    pub(super) const fn codes_offset(self, block: usize) -> usize {
        let bytes_per_sub_block = match self.sub_scales {
            SubScales::None => 0,
            SubScales::Nibbles => 1,
            SubScales::Bytes => 1 + self.has_min as usize,
        };
        let start = self.sub_scale_offset(self.sub_blocks() * bytes_per_sub_block);
        start + block * self.bits() as usize * LINE
    }

    /// The size of a tile's super-block, which is a whole number of cache lines.
    #[inline(always)]
    pub(super) const fn bytes(self) -> usize {
        self.codes_offset(self.blocks())
    }
}

/// Where one plane of a quad's codes lies.
pub(super) struct Place {
    /// Among the lines of the block.
    pub(super) line: usize,
    /// The plane's lowest bit within each byte of the word.
    pub(super) stored_bit: u32,
    /// The plane's lowest bit within the code.
    pub(super) code_bit: u32,
    /// The plane's bits in four codes side by side.
    pub(super) mask: u32,
}

impl Format {
    #[inline(always)]
    pub(super) const fn place(self, plane: usize, quad: usize) -> Place {
        let width = self.planes[plane];
        let code_bit = if plane == 0 { 0 } else { self.planes[0] };
        Place {
            line: code_bit as usize + quad % width as usize,
            stored_bit: quad as u32 / width * width,
            code_bit,
            mask: (((1 << width) - 1) << code_bit) * 0x0101_0101,
        }
    }
}
