//! The table of formats, from which the kernels of every back end follow. It imports nothing, so that the
//! build script can read it too.
//!
//! In every quantized format, a weight is
//!
//! ```text
//! scale × scale_factor × sub_scale × (value − zero_point) − min × sub_min
//! ```
//!
//! The value is the weight's *code*, or in a format with levels, the level that the code picks. A format may
//! lack the zero point, the minimum, or any of the factors. The inputs of a row are grouped in two ways:
//!
//! - A *super-block* is what ggml calls a block: 32 or 256 inputs with one `scale` and one `min`.
//! - A *sub-block* is 16 or 32 inputs with one `sub_scale` and one `sub_min`.

/// How a [`Weight`](crate::weights::Weight) is stored. The names and the layouts are ggml's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(
    non_camel_case_types,
    missing_docs,
    reason = "these are the names that files and tools show"
)]
pub enum Format {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q8_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    IQ3_S,
    IQ3_XXS,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
}

/// The type in which a super-block's `scale` is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scale {
    F16,
    F32,
    /// A byte `e`, which stands for 2^(e − 128). That is half of OCP's scale, since the levels are doubled to
    /// make them whole.
    E8M0,
}

/// How the factors of sub-blocks are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SubScales {
    None,
    /// Each factor is a signed byte.
    Bytes,
    /// One byte has `sub_scale` in its low half and `sub_min` in its high half.
    Nibbles,
}

/// The description of one quantized format.
#[derive(Clone, Copy)]
pub(crate) struct Encoding {
    pub(crate) format: Format,
    /// The number by which a GGUF file names the format.
    pub(crate) number: u32,
    /// The size of one of ggml's blocks.
    pub(crate) ggml_bytes: usize,
    /// The width in bits of each plane of a code, lowest plane first.
    pub(crate) planes: &'static [u32],
    /// The value of each code, unless that is the code itself.
    pub(crate) levels: Option<[u8; 16]>,
    /// This is zero or a power of two, so that a kernel can multiply by it with a shift.
    pub(crate) zero_point: i32,
    /// The number of inputs in a super-block.
    pub(crate) super_block: usize,
    /// The number of inputs in a sub-block.
    pub(crate) sub_block: usize,
    pub(crate) scale: Scale,
    /// A power of two.
    pub(crate) scale_factor: f32,
    pub(crate) has_min: bool,
    pub(crate) sub_scales: SubScales,
}

type Levels = [i8; 16];

const IQ4: Levels = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
// In these, a code is the rank of a magnitude, with a sign above it.
const E2M1: Levels = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
const IQ3S: Levels = [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15];
const IQ3X: Levels = [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62];
const IQ2: Levels = [8, 25, 43, 0, -8, -25, -43, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// Makes signed levels unsigned, as the codes of the other formats are.
const fn with_zero_point(levels: Levels, zero_point: i32) -> [u8; 16] {
    let mut values = [0; 16];
    let mut code = 0;
    while code < 16 {
        values[code] = (levels[code] as i32 + zero_point) as u8;
        code += 1;
    }
    values
}

#[rustfmt::skip]
pub(crate) const ENCODINGS: [Encoding; 20] = {
    macro_rules! levels {
        (-, $zero_point:tt) => { None };
        ($levels:ident, $zero_point:tt) => { Some(with_zero_point($levels, $zero_point)) };
    }
    macro_rules! table {
        ($($format:ident $number:tt $bytes:tt $planes:tt $levels:tt $zero_point:tt $super_block:tt $sub_block:tt
           $scale:ident $factor:tt $has_min:tt $sub_scales:ident;)*) => {
            [$(Encoding {
                format: Format::$format, number: $number, ggml_bytes: $bytes, planes: &$planes,
                levels: levels!($levels, $zero_point), zero_point: $zero_point, super_block: $super_block,
                sub_block: $sub_block, scale: Scale::$scale, scale_factor: $factor, has_min: $has_min,
                sub_scales: SubScales::$sub_scales,
            }),*]
        };
    }
    table! {
    //           GGUF    ggml   planes  levels  zero   super-  sub-   scale  factor  min    sub-scales
    //           number  bytes                  point  block   block
        Q4_0     2       18     [4]     -       8      32      32     F16    1.0     false  None;
        Q4_1     3       20     [4]     -       0      32      32     F16    1.0     true   None;
        Q5_0     6       22     [4, 1]  -       16     32      32     F16    1.0     false  None;
        Q5_1     7       24     [4, 1]  -       0      32      32     F16    1.0     true   None;
        Q8_0     8       34     [8]     -       128    32      32     F16    1.0     false  None;
        Q8_1     9       36     [8]     -       128    32      32     F16    1.0     false  None;
        Q2_K     10      84     [2]     -       0      256     16     F16    1.0     true   Nibbles;
        Q3_K     11      110    [2, 1]  -       4      256     16     F16    1.0     false  Bytes;
        Q4_K     12      144    [4]     -       0      256     32     F16    1.0     true   Bytes;
        Q5_K     13      176    [4, 1]  -       0      256     32     F16    1.0     true   Bytes;
        Q6_K     14      210    [4, 2]  -       32     256     16     F16    1.0     false  Bytes;
        Q8_K     15      292    [8]     -       128    256     32     F32    1.0     false  None;
        IQ4_NL   20      18     [4]     IQ4     128    32      32     F16    1.0     false  None;
        IQ4_XS   23      136    [4]     IQ4     128    256     32     F16    1.0     false  Bytes;
        MXFP4    39      17     [4]     E2M1    16     32      32     E8M0   1.0     false  None;
        IQ3_S    21      110    [4]     IQ3S    16     256     32     F16    1.0     false  Bytes;
        IQ3_XXS  18      98     [4]     IQ3X    64     256     32     F16    0.25    false  Bytes;
        IQ2_S    22      82     [2, 1]  IQ2     64     256     16     F16    0.125   false  Bytes;
        IQ2_XS   17      74     [2, 1]  IQ2     64     256     16     F16    0.125   false  Bytes;
        IQ2_XXS  16      66     [2, 1]  IQ2     64     256     32     F16    0.125   false  Bytes;
    }
};

/// The floats, each with its number in a GGUF file and its size.
const FLOATS: [(Format, u32, usize); 3] =
    [(Format::F32, 0, 4), (Format::F16, 1, 2), (Format::BF16, 30, 2)];

impl Format {
    /// Every format, floats first.
    pub fn all() -> impl Iterator<Item = Self> {
        FLOATS
            .map(|(format, ..)| format)
            .into_iter()
            .chain(ENCODINGS.map(|encoding| encoding.format))
    }

    /// The number of weights in one of ggml's blocks. A row has whole blocks.
    pub fn block_size(self) -> usize {
        self.encoding().map_or(1, |encoding| encoding.super_block)
    }

    /// The size of one of ggml's blocks.
    pub fn block_bytes(self) -> usize {
        self.number_and_bytes().1
    }

    /// The number by which a GGUF file names the format.
    pub fn gguf_number(self) -> u32 {
        self.number_and_bytes().0
    }

    fn number_and_bytes(self) -> (u32, usize) {
        let floats = FLOATS.into_iter();
        let quantized = ENCODINGS
            .iter()
            .map(|encoding| (encoding.format, encoding.number, encoding.ggml_bytes));
        let row = floats.chain(quantized).find(|row| row.0 == self);
        row.map(|(_, number, bytes)| (number, bytes)).expect("the tables have every format")
    }

    /// The format's line of the table, unless it is a float.
    pub(crate) fn encoding(self) -> Option<Encoding> {
        ENCODINGS.iter().find(|encoding| encoding.format == self).copied()
    }
}

impl Encoding {
    /// The number of bits in a code.
    #[inline(always)]
    pub(crate) const fn bits(self) -> u32 {
        self.planes[0] + if self.planes.len() > 1 { self.planes[1] } else { 0 }
    }

    /// The number of bits in a value. Levels lie on both sides of their zero point.
    #[inline(always)]
    pub(crate) const fn value_bits(self) -> u32 {
        if self.levels.is_some() { self.zero_point.ilog2() + 1 } else { self.bits() }
    }

    /// The number of sub-blocks in a super-block.
    #[inline(always)]
    pub(crate) const fn sub_blocks(self) -> usize {
        self.super_block / self.sub_block
    }

    #[inline(always)]
    pub(crate) const fn scale_bytes(self) -> usize {
        match self.scale {
            Scale::E8M0 => 1,
            Scale::F16 => 2,
            Scale::F32 => 4,
        }
    }
}
