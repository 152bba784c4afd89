//! Decodes ggml's blocks into the scales, minimums and codes that
//! [`super::format`] defines.

use half::f16;

use super::format::{Encoding, Format, Scale, SubScales};
use super::grids;

/// One decoded super-block of one row. Reading a format leaves the fields that it lacks unchanged.
pub(crate) struct SuperBlock {
    /// The bytes of the scale, in the type that the table gives.
    pub(crate) scale: [u8; 4],
    /// The bits of the minimum, an f16 that is subtracted from the weights. For formats that add
    /// their minimum, the sign is flipped.
    pub(crate) min: u16,
    /// A signed `sub_scale` for each sub-block. For Q2_K, each byte holds both `sub_scale` and
    /// `sub_min` as nibbles.
    pub(crate) sub_scales: [u8; 16],
    pub(crate) sub_mins: [u8; 8],
    /// One unsigned code for each input.
    pub(crate) codes: [u8; 256],
}

const F16_SIGN: u16 = 0x8000;

impl SuperBlock {
    pub(crate) const ZERO: Self =
        Self { scale: [0; 4], min: 0, sub_scales: [0; 16], sub_mins: [0; 8], codes: [0; 256] };

    /// Decodes one of ggml's blocks. The comment on each arm draws the block's fields, with their
    /// sizes in bytes.
    #[inline(always)]
    pub(crate) fn read(&mut self, format: Format, block: &[u8]) {
        match format {
            // [ scale 2 | codes 16 ]
            Format::Q4_0 => {
                self.set_scale(&block[..2]);
                self.set_codes::<4, 16>(&block[2..18]);
            }
            // [ scale 2 | added minimum 2 | codes 16 ]
            Format::Q4_1 => {
                self.set_scale(&block[..2]);
                self.min = half_bits(&block[2..]) ^ F16_SIGN;
                self.set_codes::<4, 16>(&block[4..20]);
            }
            // [ scale 2 | fifth bits 4 | codes 16 ]
            Format::Q5_0 => {
                self.set_scale(&block[..2]);
                self.set_codes::<4, 16>(&block[6..22]);
                self.add_high_bits::<1, 1>(&block[2..6], 4);
            }
            // [ scale 2 | added minimum 2 | fifth bits 4 | codes 16 ]
            Format::Q5_1 => {
                self.set_scale(&block[..2]);
                self.min = half_bits(&block[2..]) ^ F16_SIGN;
                self.set_codes::<4, 16>(&block[8..24]);
                self.add_high_bits::<1, 1>(&block[4..8], 4);
            }
            // [ scale 2 | signed codes 32 ]
            Format::Q8_0 => {
                self.set_scale(&block[..2]);
                self.set_signed_codes(&block[2..34]);
            }
            // [ scale 2 | sum 2 | signed codes 32 ]
            Format::Q8_1 => {
                self.set_scale(&block[..2]);
                self.set_signed_codes(&block[4..36]);
            }
            // [ sub-scales and sub-minimums 16 | codes 64 | scale 2 | minimum 2 ]
            Format::Q2_K => {
                self.sub_scales.copy_from_slice(&block[..16]);
                self.set_codes::<2, 32>(&block[16..80]);
                self.set_scale(&block[80..82]);
                self.min = half_bits(&block[82..]);
            }
            // [ third bits 32 | codes 64 | low and high bits of sub-scales 8 + 4 | scale 2 ]
            Format::Q3_K => {
                self.set_codes::<2, 32>(&block[32..96]);
                self.add_high_bits::<1, 32>(&block[..32], 2);
                self.sub_scales = [0; 16];
                add_fields::<4, 8>(&mut self.sub_scales, &block[96..104], 0);
                add_fields::<2, 4>(&mut self.sub_scales, &block[104..108], 4);
                self.sub_scales = self.sub_scales.map(|biased| biased.wrapping_sub(32));
                self.set_scale(&block[108..110]);
            }
            // [ scale 2 | minimum 2 | sub-scales and sub-minimums 12 | codes 128 ]
            Format::Q4_K => {
                self.set_six_bit_scales(&block[..16]);
                self.set_codes::<4, 32>(&block[16..144]);
            }
            // [ scale 2 | minimum 2 | sub-scales and sub-minimums 12 | fifth bits 32 | codes 128 ]
            Format::Q5_K => {
                self.set_six_bit_scales(&block[..16]);
                self.set_codes::<4, 32>(&block[48..176]);
                self.add_high_bits::<1, 32>(&block[16..48], 4);
            }
            // [ codes 128 | fifth and sixth bits 64 | sub-scales 16 | scale 2 ]
            Format::Q6_K => {
                self.set_codes::<4, 64>(&block[..128]);
                self.add_high_bits::<2, 32>(&block[128..192], 4);
                self.sub_scales.copy_from_slice(&block[192..208]);
                self.set_scale(&block[208..210]);
            }
            // [ scale 4 | signed codes 256 | sums 32 ]
            Format::Q8_K => {
                self.set_scale(&block[..4]);
                self.set_signed_codes(&block[4..260]);
            }
            // [ scale 2 | codes 16 ]
            Format::IQ4_NL => {
                self.set_scale(&block[..2]);
                self.set_codes::<4, 16>(&block[2..18]);
            }
            // [ scale 2 | high and low bits of sub-scales 2 + 4 | codes 128 ]
            Format::IQ4_XS => {
                self.set_scale(&block[..2]);
                self.sub_scales = [0; 16];
                add_fields::<4, 1>(&mut self.sub_scales, &block[4..8], 0);
                add_fields::<2, 1>(&mut self.sub_scales, &block[2..4], 4);
                self.sub_scales = self.sub_scales.map(|biased| biased.wrapping_sub(32));
                self.set_codes::<4, 16>(&block[8..136]);
            }
            // [ exponent 1 | codes 16 ]
            Format::MXFP4 => {
                self.set_scale(&block[..1]);
                self.set_codes::<4, 16>(&block[1..17]);
            }
            // [ scale 2 | grid indices 64 | their ninth bits 8 | signs 32 | sub-scales 4 ]
            Format::IQ3_S => {
                self.set_scale(&block[..2]);
                self.set_ranks::<4>(|at| {
                    grids::IQ3_S[wide_index::<1>(&block[2..], &block[66..], at)]
                });
                self.add_high_bits::<1, 1>(&block[74..106], 3);
                self.set_odd_sub_scales(&block[106..110]);
            }
            // [ scale 2 | grid indices 64 | for each sub-block, its signs and sub-scale 4 ]
            Format::IQ3_XXS => {
                self.set_scale(&block[..2]);
                self.set_ranks::<4>(|at| grids::IQ3_XXS[usize::from(block[2 + at])]);
                self.add_signs_and_sub_scales(|sub_block| &block[66 + 4 * sub_block..], 3);
            }
            // [ scale 2 | grid indices 32 | signs 32 | high bits of the indices 8 | sub-scales 8 ]
            Format::IQ2_S => {
                self.set_scale(&block[..2]);
                self.set_ranks::<8>(|at| {
                    grids::IQ2_S[wide_index::<2>(&block[2..], &block[66..], at)]
                });
                self.add_high_bits::<1, 1>(&block[34..66], 2);
                self.set_odd_sub_scales(&block[74..82]);
            }
            // [ scale 2 | for each eight weights, a grid index of 9 bits and 7 signs, 64 | sub-scales 8 ]
            Format::IQ2_XS => {
                let entry = |at: usize| half_bits(&block[2 + 2 * at..]);
                self.set_scale(&block[..2]);
                self.set_ranks::<8>(|at| grids::IQ2_XS[usize::from(entry(at) & 511)]);
                let signs: [u8; 32] = std::array::from_fn(|at| with_parity((entry(at) >> 9) as u8));
                self.add_high_bits::<1, 1>(&signs, 2);
                self.set_odd_sub_scales(&block[66..74]);
            }
            // [ scale 2 | for each sub-block, its grid indices 4, and its signs and sub-scale 4 ]
            Format::IQ2_XXS => {
                self.set_scale(&block[..2]);
                self.set_ranks::<8>(|at| {
                    grids::IQ2_XXS[usize::from(block[2 + at / 4 * 8 + at % 4])]
                });
                self.add_signs_and_sub_scales(|sub_block| &block[6 + 8 * sub_block..], 2);
            }
            Format::F32 | Format::F16 | Format::BF16 => {
                unreachable!("the table of formats has no floats")
            }
        }
    }

    /// Fills `out` with the super-block's weights, which have the bits of ggml's own dequantization.
    #[inline(always)]
    pub(crate) fn dequantize(&self, encoding: Encoding, out: &mut [f32]) {
        let scale = encoding.scale_factor
            * match encoding.scale {
                Scale::F16 => f16::from_bits(half_bits(&self.scale)).to_f32(),
                Scale::F32 => f32::from_ne_bytes(self.scale),
                // The smallest two of these are subnormal.
                Scale::E8M0 => match u32::from(self.scale[0]) {
                    exponent @ 0..2 => f32::from_bits(1 << (21 + exponent)),
                    exponent => f32::from_bits((exponent - 1) << 23),
                },
            };
        let sub_blocks = out
            .chunks_exact_mut(encoding.sub_block)
            .zip(self.codes.chunks_exact(encoding.sub_block));
        for (index, (out, codes)) in sub_blocks.enumerate() {
            let (sub_scale, sub_min) = match encoding.sub_scales {
                SubScales::None => (1, 1),
                SubScales::Bytes => (
                    self.sub_scales[index],
                    if encoding.has_min { self.sub_mins[index] } else { 0 },
                ),
                SubScales::Nibbles => (self.sub_scales[index] & 15, self.sub_scales[index] >> 4),
            };
            let scale = scale * f32::from(sub_scale.cast_signed());
            let min = if encoding.has_min {
                f16::from_bits(self.min).to_f32() * f32::from(sub_min)
            } else {
                0.0
            };
            for (out, &code) in out.iter_mut().zip(codes) {
                let value = encoding.levels.map_or(code, |levels| levels[usize::from(code & 15)]);
                *out = scale * (i32::from(value) - encoding.zero_point) as f32 - min;
            }
        }
    }

    /// Sets the codes to the ranks in the [grid](grids) entries that `entry` gives, one for each `WEIGHTS` weights.
    #[inline(always)]
    fn set_ranks<const WEIGHTS: usize>(&mut self, entry: impl Fn(usize) -> u16) {
        let bits = 16 / WEIGHTS;
        let (groups, _) = self.codes.as_chunks_mut::<WEIGHTS>();
        for (at, codes) in groups.iter_mut().enumerate() {
            let ranks = entry(at);
            *codes =
                std::array::from_fn(|weight| (ranks >> (bits * weight)) as u8 & ((1 << bits) - 1));
        }
    }

    /// Sets the sub-scales from nibbles, of which `n` stands for `2n + 1`.
    #[inline(always)]
    fn set_odd_sub_scales(&mut self, nibbles: &[u8]) {
        self.sub_scales = [1; 16];
        add_fields::<4, 1>(&mut self.sub_scales, nibbles, 1);
    }

    /// Reads a `u32` for each sub-block of 32: four times 7 signs, and above them the nibble of an odd sub-scale.
    #[inline(always)]
    fn add_signs_and_sub_scales<'a>(&mut self, field: impl Fn(usize) -> &'a [u8], sign_bit: u32) {
        let mut signs = [[0; 4]; 8];
        for (sub_block, signs) in signs.iter_mut().enumerate() {
            let packed: u32 = bytemuck::pod_read_unaligned(&field(sub_block)[..4]);
            *signs = [0, 7, 14, 21].map(|shift| with_parity((packed >> shift) as u8 & 127));
            self.sub_scales[sub_block] = 2 * (packed >> 28) as u8 + 1;
        }
        self.add_high_bits::<1, 1>(signs.as_flattened(), sign_bit);
    }

    #[inline(always)]
    fn set_scale(&mut self, bytes: &[u8]) {
        self.scale[..bytes.len()].copy_from_slice(bytes);
    }

    /// Sets the codes to the fields of `BITS` bits that `bytes` holds, packed as for `add_fields`.
    #[inline(always)]
    fn set_codes<const BITS: usize, const GROUP: usize>(&mut self, bytes: &[u8]) {
        self.codes[..bytes.len() * 8 / BITS].fill(0);
        add_fields::<BITS, GROUP>(&mut self.codes, bytes, 0);
    }

    /// Adds `BITS` more bits to each code, from `lowest_bit` on.
    #[inline(always)]
    fn add_high_bits<const BITS: usize, const GROUP: usize>(
        &mut self,
        bytes: &[u8],
        lowest_bit: u32,
    ) {
        add_fields::<BITS, GROUP>(&mut self.codes, bytes, lowest_bit);
    }

    /// Sets the codes from signed bytes, which become unsigned with a zero point of 128.
    #[inline(always)]
    fn set_signed_codes(&mut self, bytes: &[u8]) {
        for (code, byte) in self.codes.iter_mut().zip(bytes) {
            *code = byte.wrapping_add(128);
        }
    }

    /// Decodes the header of Q4_K and Q5_K: the scale, the minimum, and a 6-bit `sub_scale` and
    /// `sub_min` for each of eight sub-blocks. For `i` in `0..4`, the factors lie as follows:
    ///
    /// ```text
    /// byte 4 + i    [ top 2 bits of sub_scale[i + 4] | sub_scale[i]                   ]
    /// byte 8 + i    [ top 2 bits of sub_min[i + 4]   | sub_min[i]                     ]
    /// byte 12 + i   [ low 4 bits of sub_min[i + 4]   | low 4 bits of sub_scale[i + 4] ]
    /// ```
    #[inline(always)]
    fn set_six_bit_scales(&mut self, header: &[u8]) {
        self.set_scale(&header[..2]);
        self.min = half_bits(&header[2..]);
        for index in 0..4 {
            let [scale, min, low_bits] = [4, 8, 12].map(|start| header[start + index]);
            self.sub_scales[index] = scale & 63;
            self.sub_mins[index] = min & 63;
            self.sub_scales[index + 4] = (scale >> 6) << 4 | low_bits & 15;
            self.sub_mins[index + 4] = (min >> 6) << 4 | low_bits >> 4;
        }
    }
}

#[inline(always)]
fn half_bits(bytes: &[u8]) -> u16 {
    u16::from_ne_bytes([bytes[0], bytes[1]])
}

/// Eight weights have an even number of minus signs, so the eighth follows from the seven that are stored.
#[inline(always)]
fn with_parity(seven_signs: u8) -> u8 {
    seven_signs | ((seven_signs.count_ones() & 1) << 7) as u8
}

/// Grid index number `at`, of which `low` has a byte, and `high` a further field of `BITS` bits.
#[inline(always)]
fn wide_index<const BITS: usize>(low: &[u8], high: &[u8], at: usize) -> usize {
    let high_bits = usize::from(high[at * BITS / 8]) >> (at * BITS % 8) & ((1 << BITS) - 1);
    usize::from(low[at]) | high_bits << 8
}

/// ORs a field of `BITS` bits from `bytes` into each value, from `lowest_bit` on.
///
/// ggml packs such fields in groups of `GROUP` bytes. The lowest fields of a group's bytes belong
/// to the first `GROUP` values, the fields above them to the next `GROUP` values, and so on.
#[inline(always)]
fn add_fields<const BITS: usize, const GROUP: usize>(
    values: &mut [u8],
    bytes: &[u8],
    lowest_bit: u32,
) {
    let (values, _) = values.as_chunks_mut::<GROUP>();
    let (groups, _) = bytes.as_chunks::<GROUP>();
    for (group, values) in groups.iter().zip(values.chunks_mut(8 / BITS)) {
        for (field, values) in values.iter_mut().enumerate() {
            for (value, byte) in values.iter_mut().zip(group) {
                *value |= (byte >> (field * BITS) & ((1 << BITS) - 1)) << lowest_bit;
            }
        }
    }
}
