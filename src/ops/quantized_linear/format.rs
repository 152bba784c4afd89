//! The format table, which describes each quantized format, and the layout of weights on the CPU.
//!
//! In every format, a weight is
//!
//! ```text
//! scale × sub_scale × (code − zero_point) − min × sub_min
//! ```
//!
//! A format may lack the zero point, the minimum, or the factors `sub_scale` and `sub_min`. The
//! inputs of a row are grouped in three ways:
//!
//! - A *super-block* is what ggml calls a block: 32 or 256 inputs with one `scale` and one `min`.
//! - A *block* is 32 inputs, which the kernel unpacks and multiplies at once.
//! - A *sub-block* is 16 or 32 inputs with one `sub_scale` and one `sub_min`.
//!
//! A tile is [`TILE_OUTPUTS`] rows of the weight, and holds their super-blocks in the order of the
//! inputs. Each field of a super-block has the values of all rows side by side, so that a vector
//! has one row in each lane and no product ends in a sum across lanes:
//!
//! ```text
//! [ scale × 32 | min × 32 | sub_scale × 32 ... | sub_min × 32 ... | codes ... ]
//!                           per sub-block        per sub-block      per block
//! ```
//!
//! Codes are cut into *planes* of 8, 4, 2 or 1 bits, lowest bits first. A plane of `w` bits takes
//! `w` *lines*, and a line holds one `u32` for each of the tile's 32 rows. So a block takes as many
//! lines as a code has bits.
//!
//! A *quad* is the codes of four adjacent inputs, one in each byte of a `u32`. Quad `q` lies in
//! line `q % w` of each plane, at bit `q / w × w` of each byte. A shift and a mask therefore give a
//! vector of quads. For Q5_0, with planes of 4 bits and 1 bit, each byte holds parts of these
//! quads:
//!
//! ```text
//! bit        7    6    5    4    3    2    1    0
//! line 0   [        q4         |        q0         ]   low four bits of the codes
//! line 1   [        q5         |        q1         ]
//! line 2   [        q6         |        q2         ]
//! line 3   [        q7         |        q3         ]
//! line 4   [ q7 | q6 | q5 | q4 | q3 | q2 | q1 | q0 ]   fifth bits
//! ```

use candle_core::quantized::GgmlDType;

use crate::simd::integers::BLOCK;

/// The number of outputs, that is, rows of the weight, in one tile.
pub(super) const TILE_OUTPUTS: usize = 32;
/// The size of one line of codes, which is a `u32` for each row of the tile.
pub(super) const CODE_LINE_BYTES: usize = 4 * TILE_OUTPUTS;

/// The type in which a super-block's `scale` is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scale {
    F16,
    F32,
}

/// How the factors of sub-blocks are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SubScales {
    None,
    /// Each factor is a signed byte.
    Bytes,
    /// One byte has `sub_scale` in its low half and `sub_min` in its high half.
    Nibbles,
}

/// The description of one quantized format.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) dtype: GgmlDType,
    /// The width in bits of each plane of a code, lowest plane first.
    pub(super) planes: &'static [u32],
    /// The value that is subtracted from each code. It is zero or a power of two, so that the
    /// kernel can multiply by it with a shift.
    pub(super) zero_point: i32,
    /// The number of inputs in a super-block.
    pub(super) super_block: usize,
    /// The number of inputs in a sub-block, which is a whole block or half of one.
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

/// An index into [`FORMATS`].
#[derive(Clone, Copy)]
pub(super) struct FormatId(usize);

/// Code that is compiled for each format.
pub(super) trait FormatKernel {
    type Output;
    /// `FORMAT` is an index into [`FORMATS`].
    fn run<const FORMAT: usize>(self) -> Self::Output;
}

impl FormatId {
    /// Looks up the format of `dtype`. It returns `None` for the float dtypes, which are not
    /// quantized.
    pub(super) fn of(dtype: GgmlDType) -> Option<Self> {
        FORMATS.iter().position(|format| format.dtype == dtype).map(Self)
    }

    pub(super) fn get(self) -> Format {
        FORMATS[self.0]
    }

    /// Runs the instance of `kernel` that was compiled for this format.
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
    /// The number of bits in a code.
    #[inline(always)]
    pub(super) const fn bits(self) -> u32 {
        self.planes[0] + if self.planes.len() > 1 { self.planes[1] } else { 0 }
    }

    /// The number of blocks in a super-block.
    #[inline(always)]
    pub(super) const fn blocks(self) -> usize {
        self.super_block / BLOCK
    }

    /// The number of sub-blocks in a super-block.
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
        start + block * self.bits() as usize * CODE_LINE_BYTES
    }

    /// The size of a tile's super-block, which is a whole number of cache lines.
    #[inline(always)]
    pub(super) const fn bytes(self) -> usize {
        self.codes_offset(self.blocks())
    }
}

/// Where one plane of a quad's codes lies.
pub(super) struct Place {
    /// The index of the line among the block's lines.
    pub(super) line: usize,
    /// The position of the plane's lowest bit within each byte of the stored `u32`.
    pub(super) stored_bit: u32,
    /// The position of the plane's lowest bit within the code.
    pub(super) code_bit: u32,
    /// The mask that selects the plane's bits in each of a quad's four unpacked codes.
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
