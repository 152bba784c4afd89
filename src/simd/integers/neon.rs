//! Dot products on 64-bit Arm: `sdot` where there is one, and otherwise widening multiplications.

use std::arch::aarch64::*;
use std::arch::asm;
use std::ops::Range;

use super::{BLOCK, IntegerDot, QUADS, quad};
use crate::simd::neon::Neon;
use crate::simd::{Simd, register_ops};

/// The items of `IntegerDot` that both NEON tokens have in common.
macro_rules! lanes_of_128_bits {
    () => {
        type Simd = Neon;
        type Ints = int32x4_t;
        const SIGNED_CODES: bool = true;

        #[inline(always)]
        fn simd(self) -> Neon {
            self.0
        }

        register_ops! {
            fn splat(value: i32) -> int32x4_t { vdupq_n_s32(value) }
            fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
            fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
            fn shift_left(a: int32x4_t, bits: u32) -> int32x4_t {
                vshlq_s32(a, vdupq_n_s32(bits as i32))
            }
            fn shift_right(a: int32x4_t, bits: u32) -> int32x4_t {
                let by = vdupq_n_s32(-(bits as i32));
                vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), by))
            }
            fn to_floats(a: int32x4_t) -> float32x4_t { vcvtq_f32_s32(a) }
            fn as_floats(a: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(a) }
            fn look_up(table: &[u8; 16], codes: int32x4_t) -> int32x4_t {
                let table = vreinterpretq_u8_p128(u128::from_ne_bytes(*table));
                vreinterpretq_s32_u8(vqtbl1q_u8(table, vreinterpretq_u8_s32(codes)))
            }
        }

        #[inline(always)]
        fn load_quads(self, bytes: &[u8]) -> int32x4_t {
            // SAFETY: `self` proves that the instruction exists, and slicing checks that the bytes
            // that it reads are in bounds.
            unsafe { vreinterpretq_s32_u8(vld1q_u8(bytes[..16].as_ptr())) }
        }

        #[inline(always)]
        fn load_signed_bytes(self, bytes: &[u8]) -> int32x4_t {
            let four: u32 = bytemuck::pod_read_unaligned(&bytes[..4]);
            // SAFETY: `self` proves that the instructions exist, and they touch no memory.
            unsafe { vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four.into())))) }
        }
    };
}

/// A token that proves that the processor has NEON with the `dotprod` extension.
#[derive(Clone, Copy)]
pub(super) struct NeonDotprod(Neon);

impl NeonDotprod {
    #[inline]
    pub(super) fn detect() -> Option<Self> {
        Neon::detect().filter(|_| std::arch::is_aarch64_feature_detected!("dotprod")).map(Self)
    }
}

/// Adds to `sums` the dot product of each lane of `codes` with lane `LANE` of `x`. This is assembly
/// because the intrinsic is unstable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot<const LANE: usize>(mut sums: int32x4_t, codes: int32x4_t, x: int32x4_t) -> int32x4_t {
    // SAFETY: this function's target features include the instruction, which touches only the
    // registers named here.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {codes:v}.16b, {x:v}.4b[{lane}]",
            sums = inout(vreg) sums,
            codes = in(vreg) codes,
            x = in(vreg) x,
            lane = const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl IntegerDot for NeonDotprod {
    lanes_of_128_bits!();

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found both features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn add_products(
        self,
        sums: int32x4_t,
        codes: &[int32x4_t; QUADS],
        _: u32,
        x: &[i8; BLOCK],
        quads: Range<usize>,
    ) -> int32x4_t {
        // `max_quads` is 1 for this token, so the range holds a single quad.
        let index = quads.start;
        let four_quads = self.load_quads(bytemuck::cast_slice(&x[index / 4 * 16..]));
        // SAFETY: `self` proves that the instruction exists.
        unsafe {
            match index % 4 {
                0 => sdot::<0>(sums, codes[index], four_quads),
                1 => sdot::<1>(sums, codes[index], four_quads),
                2 => sdot::<2>(sums, codes[index], four_quads),
                _ => sdot::<3>(sums, codes[index], four_quads),
            }
        }
    }
}

/// A token for plain NEON, which multiplies bytes into 16-bit sums.
#[derive(Clone, Copy)]
pub(super) struct NeonWidening(Neon);

impl NeonWidening {
    #[inline]
    pub(super) fn detect() -> Option<Self> {
        Neon::detect().map(Self)
    }
}

impl IntegerDot for NeonWidening {
    lanes_of_128_bits!();

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.vectorize(body)
    }

    /// Each quad adds one product to each 16-bit sum, so a call takes only as many quads as can
    /// never overflow it.
    #[inline(always)]
    fn max_quads(bits: u32) -> usize {
        let largest_code = if bits == 8 { 128 } else { (1 << bits) - 1 };
        QUADS.min(i16::MAX as usize / (largest_code * 127))
    }

    #[inline(always)]
    fn add_products(
        self,
        sums: int32x4_t,
        codes: &[int32x4_t; QUADS],
        _: u32,
        x: &[i8; BLOCK],
        quads: Range<usize>,
    ) -> int32x4_t {
        // SAFETY: `self` proves that the instructions exist, and they touch no memory.
        unsafe {
            let mut first_lanes = vdupq_n_s16(0);
            let mut last_lanes = vdupq_n_s16(0);
            for index in quads {
                let x = vreinterpretq_s8_s32(self.splat(quad(x, index)));
                let codes = vreinterpretq_s8_s32(codes[index]);
                first_lanes = vmlal_s8(first_lanes, vget_low_s8(codes), vget_low_s8(x));
                last_lanes = vmlal_high_s8(last_lanes, codes, x);
            }
            vaddq_s32(sums, vpaddq_s32(vpaddlq_s16(first_lanes), vpaddlq_s16(last_lanes)))
        }
    }
}
