//! Reads ggml's blocks, as a `QTensor` holds them, into the terms of [`super::format`].

use candle_core::quantized::GgmlDType;

/// One super-block of one row. A format leaves the fields that it lacks alone.
pub(super) struct SuperBlock {
    /// The bytes of an f16 or an f32.
    pub(super) scale: [u8; 4],
    /// The bits of an f16, which is subtracted.
    pub(super) min: u16,
    /// Signed bytes, or two nibbles each.
    pub(super) sub_scales: [u8; 16],
    pub(super) sub_mins: [u8; 8],
    pub(super) codes: [u8; 256],
}

const F16_SIGN: u16 = 0x8000;

impl SuperBlock {
    pub(super) const ZERO: Self =
        Self { scale: [0; 4], min: 0, sub_scales: [0; 16], sub_mins: [0; 8], codes: [0; 256] };

    /// Each arm gives the fields of its block, with their sizes in bytes.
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

    #[inline(always)]
    fn set_codes<const BITS: usize, const RUN: usize>(&mut self, bytes: &[u8]) {
        self.codes[..bytes.len() * 8 / BITS].fill(0);
        add_fields::<BITS, RUN>(&mut self.codes, bytes, 0);
    }

    #[inline(always)]
    fn add_high_bits<const BITS: usize, const RUN: usize>(
        &mut self,
        bytes: &[u8],
        lowest_bit: u32,
    ) {
        add_fields::<BITS, RUN>(&mut self.codes, bytes, lowest_bit);
    }

    #[inline(always)]
    fn set_signed_codes(&mut self, bytes: &[u8]) {
        for (code, byte) in self.codes.iter_mut().zip(bytes) {
            *code = byte.wrapping_add(128);
        }
    }

    /// The first four sub-blocks have a byte for each factor, whose two spare bits are the high bits of the
    /// other four's. Those have their low bits in the last four bytes.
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

/// Sets `BITS` bits of each value, from `lowest_bit` on. ggml packs such fields in runs of `RUN` bytes: the
/// lowest fields of a run's bytes are the first `RUN` values, the fields above them the next, and so on.
#[inline(always)]
fn add_fields<const BITS: usize, const RUN: usize>(
    values: &mut [u8],
    bytes: &[u8],
    lowest_bit: u32,
) {
    let (values, _) = values.as_chunks_mut::<RUN>();
    let (runs, _) = bytes.as_chunks::<RUN>();
    for (run, values) in runs.iter().zip(values.chunks_mut(8 / BITS)) {
        for (field, values) in values.iter_mut().enumerate() {
            for (value, byte) in values.iter_mut().zip(run) {
                *value |= (byte >> (field * BITS) & ((1 << BITS) - 1)) << lowest_bit;
            }
        }
    }
}
