//! The vector trait with four lanes, on the NEON that every 64-bit Arm processor has. It uses no
//! later extensions.

use std::arch::aarch64::*;

use super::e4m3;
use super::{Float, Format, Simd, register_ops};

/// A token that proves that the processor has NEON.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    #[inline]
    pub(crate) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    register_ops! {
        // Rounds each lane to bf16, to nearest even. The low half of each result is unspecified.
        fn bf16_in_high_half(a: float32x4_t) -> uint32x4_t {
            let bits = vreinterpretq_u32_f32(a);
            let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
            let rounded = vaddq_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7fff));
            // Rounding could carry a NaN's payload into its sign, or cut it down to infinity. So a
            // NaN lane is set to all ones, which is a NaN too.
            vornq_u32(rounded, vceqq_f32(a, a))
        }
    }
}

impl Simd for Neon {
    type Vector = float32x4_t;
    type Mask = uint32x4_t;
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const SUM_ORDER: &'static [usize] = &[1, 2];

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found NEON.
        unsafe { enabled(body) }
    }

    register_ops! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
            vfmaq_f32(c, a, b)
        }
        fn mul_sub(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
            vfmaq_f32(vnegq_f32(c), a, b)
        }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t { vminq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn deinterleave(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
            [vuzp1q_f32(a, b), vuzp2q_f32(a, b)]
        }
        fn interleave(even: float32x4_t, odd: float32x4_t) -> [float32x4_t; 2] {
            [vzip1q_f32(even, odd), vzip2q_f32(even, odd)]
        }
        fn reduce_sum4(vectors: [float32x4_t; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let sums = vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
            [vgetq_lane_f32::<0>(sums), vgetq_lane_f32::<1>(sums), vgetq_lane_f32::<2>(sums), vgetq_lane_f32::<3>(sums)]
        }
        fn add_bits(a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vaddq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)))
        }
        fn bits_to_exponent(a: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)))
        }
        fn unpack_bf16(pairs: float32x4_t) -> [float32x4_t; 2] {
            let bits = vreinterpretq_u32_f32(pairs);
            let high = vandq_u32(bits, vdupq_n_u32(!0xffff));
            [vreinterpretq_f32_u32(vshlq_n_u32::<16>(bits)), vreinterpretq_f32_u32(high)]
        }
        fn pack_bf16(low: float32x4_t, high: float32x4_t) -> float32x4_t {
            let low = Self(()).bf16_in_high_half(low);
            let high = Self(()).bf16_in_high_half(high);
            vreinterpretq_f32_u32(vsriq_n_u32::<16>(high, low))
        }
        fn reduce_sum(a: float32x4_t) -> f32 { vaddvq_f32(a) }
        fn reduce_max(a: float32x4_t) -> f32 { vmaxvq_f32(a) }
        fn reduce_sum_bits(a: float32x4_t) -> u32 { vaddvq_u32(vreinterpretq_u32_f32(a)) }
        fn cmp_ge(a: float32x4_t, b: float32x4_t) -> uint32x4_t { vcgeq_f32(a, b) }
        fn cmp_eq(a: float32x4_t, b: float32x4_t) -> uint32x4_t { vceqq_f32(a, b) }
        fn cmp_ord(a: float32x4_t, b: float32x4_t) -> uint32x4_t {
            let nan_if_either = vmaxq_f32(a, b);
            vceqq_f32(nan_if_either, nan_if_either)
        }
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vandq_u32(a, b) }
        fn mask_or_zero(mask: uint32x4_t, a: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vandq_u32(mask, vreinterpretq_u32_f32(a)))
        }
        fn movemask(mask: uint32x4_t) -> u32 {
            let lane_bits = vcombine_u32(vcreate_u32(2 << 32 | 1), vcreate_u32(8 << 32 | 4));
            vaddvq_u32(vandq_u32(mask, lane_bits))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // The prefetch intrinsic is unstable, so this is assembly.
        // SAFETY: a prefetch never faults, and changes no memory or register.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }

    #[inline(always)]
    unsafe fn load<T: Float>(self, from: *const T) -> float32x4_t {
        // SAFETY: the caller promises 4 elements of this format.
        unsafe {
            match T::FORMAT {
                Format::F32 => vld1q_f32(from.cast()),
                Format::F16 => vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast()))),
                Format::BF16 => vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))),
                Format::E4m3 => e4m3::load(self, from.cast(), Self::LANES),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Float>(self, to: *mut T, a: float32x4_t) {
        // SAFETY: the caller promises 4 elements of this format.
        unsafe {
            match T::FORMAT {
                Format::F32 => vst1q_f32(to.cast(), a),
                Format::F16 => vst1_u16(to.cast(), vreinterpret_u16_f16(vcvt_f16_f32(a))),
                Format::BF16 => vst1_u16(to.cast(), vshrn_n_u32::<16>(self.bf16_in_high_half(a))),
                Format::E4m3 => e4m3::store(self, to.cast(), Self::LANES, a),
            }
        }
    }
}
