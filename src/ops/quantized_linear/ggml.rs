//! Decodes ggml's blocks, as a `QTensor` holds them, into the scales, minimums and codes that
//! [`super::format`] defines.

use candle_core::quantized::GgmlDType;

/// One decoded super-block of one row. Reading a format leaves the fields that it lacks unchanged.
pub(super) struct SuperBlock {
    /// The bytes of the scale, which is an f16 or an f32.
    pub(super) scale: [u8; 4],
    /// The bits of the minimum, an f16 that is subtracted from the weights. For formats that add
    /// their minimum, the sign is flipped.
    pub(super) min: u16,
    /// A signed `sub_scale` for each sub-block. For Q2K, each byte holds both `sub_scale` and
    /// `sub_min` as nibbles.
    pub(super) sub_scales: [u8; 16],
    pub(super) sub_mins: [u8; 8],
    /// One unsigned code for each input.
    pub(super) codes: [u8; 256],
}

const F16_SIGN: u16 = 0x8000;

impl SuperBlock {
    pub(super) const ZERO: Self =
        Self { scale: [0; 4], min: 0, sub_scales: [0; 16], sub_mins: [0; 8], codes: [0; 256] };

    /// Decodes one of ggml's blocks. The comment on each arm draws the block's fields, with their
    /// sizes in bytes.
    #[inline(always)]
    pub(super) fn read(&mut self, dtype: GgmlDType, block: &[u8]) {
        match dtype {
            // [ scale 2 | codes 16 ]
            GgmlDType::Q4_0 => {
                self.set_scale(&block[..2]);
                self.set_codes::<4, 16>(&block[2..18]);
            }
            // [ scale 2 | added minimum 2 | codes 16 ]
            GgmlDType::Q4_1 => {
                self.set_scale(&block[..2]);
                self.min = half_bits(&block[2..]) ^ F16_SIGN;
                self.set_codes::<4, 16>(&block[4..20]);
            }
            // [ scale 2 | fifth bits 4 | codes 16 ]
            GgmlDType::Q5_0 => {
                self.set_scale(&block[..2]);
                self.set_codes::<4, 16>(&block[6..22]);
                self.add_high_bits::<1, 1>(&block[2..6], 4);
            }
            // [ scale 2 | added minimum 2 | fifth bits 4 | codes 16 ]
            GgmlDType::Q5_1 => {
                self.set_scale(&block[..2]);
                self.min = half_bits(&block[2..]) ^ F16_SIGN;
                self.set_codes::<4, 16>(&block[8..24]);
                self.add_high_bits::<1, 1>(&block[4..8], 4);
            }
            // [ scale 2 | signed codes 32 ]
            GgmlDType::Q8_0 => {
                self.set_scale(&block[..2]);
                self.set_signed_codes(&block[2..34]);
            }
            // [ scale 2 | sum 2 | signed codes 32 ]
            GgmlDType::Q8_1 => {
                self.set_scale(&block[..2]);
                self.set_signed_codes(&block[4..36]);
            }
            // [ sub-scales and sub-minimums 16 | codes 64 | scale 2 | minimum 2 ]
            GgmlDType::Q2K => {
                self.sub_scales.copy_from_slice(&block[..16]);
                self.set_codes::<2, 32>(&block[16..80]);
                self.set_scale(&block[80..82]);
                self.min = half_bits(&block[82..]);
            }
            // [ third bits 32 | codes 64 | low and high bits of sub-scales 8 + 4 | scale 2 ]
            GgmlDType::Q3K => {
                self.set_codes::<2, 32>(&block[32..96]);
                self.add_high_bits::<1, 32>(&block[..32], 2);
                self.sub_scales = [0; 16];
                add_fields::<4, 8>(&mut self.sub_scales, &block[96..104], 0);
                add_fields::<2, 4>(&mut self.sub_scales, &block[104..108], 4);
                self.sub_scales = self.sub_scales.map(|biased| biased.wrapping_sub(32));
                self.set_scale(&block[108..110]);
            }
            // [ scale 2 | minimum 2 | sub-scales and sub-minimums 12 | codes 128 ]
            GgmlDType::Q4K => {
                self.set_six_bit_scales(&block[..16]);
                self.set_codes::<4, 32>(&block[16..144]);
            }
            // [ scale 2 | minimum 2 | sub-scales and sub-minimums 12 | fifth bits 32 | codes 128 ]
            GgmlDType::Q5K => {
                self.set_six_bit_scales(&block[..16]);
                self.set_codes::<4, 32>(&block[48..176]);
                self.add_high_bits::<1, 32>(&block[16..48], 4);
            }
            // [ codes 128 | fifth and sixth bits 64 | sub-scales 16 | scale 2 ]
            GgmlDType::Q6K => {
                self.set_codes::<4, 64>(&block[..128]);
                self.add_high_bits::<2, 32>(&block[128..192], 4);
                self.sub_scales.copy_from_slice(&block[192..208]);
                self.set_scale(&block[208..210]);
            }
            // [ scale 4 | signed codes 256 | sums 32 ]
            GgmlDType::Q8K => {
                self.set_scale(&block[..4]);
                self.set_signed_codes(&block[4..260]);
            }
            GgmlDType::F32 | GgmlDType::F16 | GgmlDType::BF16 => {
                unreachable!("the table of formats has no floats")
            }
        }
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

    /// Decodes the header of Q4K and Q5K: the scale, the minimum, and a 6-bit `sub_scale` and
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
