//! Dot products of bytes with a single lane. This is the fallback for any processor, and the
//! reference that the other implementations are tested against.

use std::ops::Range;

use super::{BLOCK, IntegerDot, QUADS};
use crate::simd::scalar::Scalar;

#[derive(Clone, Copy)]
pub(super) struct ScalarDot;

impl IntegerDot for ScalarDot {
    type Simd = Scalar;
    type Ints = i32;

    fn simd(self) -> Scalar {
        Scalar
    }

    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn splat(self, value: i32) -> i32 {
        value
    }

    fn and(self, a: i32, b: i32) -> i32 {
        a & b
    }

    fn xor(self, a: i32, b: i32) -> i32 {
        a ^ b
    }

    fn shift_left(self, a: i32, bits: u32) -> i32 {
        a << bits
    }

    fn shift_right(self, a: i32, bits: u32) -> i32 {
        (a.cast_unsigned() >> bits).cast_signed()
    }

    fn to_floats(self, a: i32) -> f32 {
        a as f32
    }

    fn as_floats(self, a: i32) -> f32 {
        f32::from_bits(a.cast_unsigned())
    }

    fn look_up(self, table: &[u8; 16], codes: i32) -> i32 {
        i32::from_le_bytes(codes.to_le_bytes().map(|code| table[usize::from(code & 15)]))
    }

    fn load_quads(self, bytes: &[u8]) -> i32 {
        i32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
    }

    fn load_signed_bytes(self, bytes: &[u8]) -> i32 {
        bytes[0].cast_signed().into()
    }

    fn max_quads(_: u32) -> usize {
        QUADS
    }

    #[inline]
    fn add_products(
        self,
        mut sum: i32,
        codes: &[i32; QUADS],
        _: u32,
        x: &[i8; BLOCK],
        quads: Range<usize>,
    ) -> i32 {
        for index in 4 * quads.start..4 * quads.end {
            let code = codes[index / 4] >> (8 * (index % 4)) & 0xff;
            sum += code * i32::from(x[index]);
        }
        sum
    }
}
