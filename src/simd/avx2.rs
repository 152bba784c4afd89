//! The vector trait with eight lanes, on AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use super::e4m3;
use super::{Float, Format, Simd, register_ops};

/// A token that proves that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    #[inline]
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    /// Makes an AVX2 token from an AVX-512 one. This is sound because `Avx512::detect` also checks
    /// for the features that this token stands for.
    #[inline(always)]
    pub(super) fn within(_: super::avx512::Avx512) -> Self {
        Self(())
    }

    register_ops! {
        fn widen_bf16(halves: __m128i) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves)))
        }
        // Rounds each lane to bf16, to nearest even. The low half of each result is unspecified.
        fn bf16_in_high_half(a: __m256) -> __m256i {
            let bits = _mm256_castps_si256(a);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff));
            // Rounding could carry a NaN's payload into its sign, or cut it down to infinity. So a
            // NaN lane is set to all ones, which is a NaN too and cheaper than a blend.
            let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(a, a));
            _mm256_or_si256(rounded, nan)
        }
        fn round_to_bf16(a: __m256) -> __m128i {
            let halves = _mm256_srli_epi32::<16>(Self(()).bf16_in_high_half(a));
            _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves))
        }
    }

    /// Reduces all lanes to one value with `combine`, at lane distances of 4, 2 and 1.
    #[inline(always)]
    fn fold(self, a: __m256, combine: impl Fn(Self, __m256, __m256) -> __m256) -> f32 {
        // SAFETY: `self` proves that the instructions exist, and they touch no memory.
        unsafe {
            let a = combine(self, a, _mm256_permute2f128_ps::<1>(a, a));
            let a = combine(self, a, _mm256_permute_ps::<0b01_00_11_10>(a));
            _mm256_cvtss_f32(combine(self, a, _mm256_movehdup_ps(a)))
        }
    }
}

impl Simd for Avx2 {
    type Vector = __m256;
    type Mask = __m256;
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const SUM_ORDER: &'static [usize] = &[2, 1, 4];

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found each of these features.
        unsafe { enabled(body) }
    }

    register_ops! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn mul_sub(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmsub_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn deinterleave(a: __m256, b: __m256) -> [__m256; 2] {
            let low = _mm256_permute2f128_ps::<0x20>(a, b);
            let high = _mm256_permute2f128_ps::<0x31>(a, b);
            [_mm256_shuffle_ps::<0b10_00_10_00>(low, high), _mm256_shuffle_ps::<0b11_01_11_01>(low, high)]
        }
        fn interleave(even: __m256, odd: __m256) -> [__m256; 2] {
            let (low, high) = (_mm256_unpacklo_ps(even, odd), _mm256_unpackhi_ps(even, odd));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
        fn reduce_sum4(vectors: [__m256; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let crossed = _mm256_shuffle_ps::<0b01_00_11_10>(ab, cd);
            let all = _mm256_add_ps(_mm256_blend_ps::<0b1100_1100>(ab, cd), crossed);
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn add_bits(a: __m256, b: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)))
        }
        fn bits_to_exponent(a: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
        }
        fn unpack_bf16(pairs: __m256) -> [__m256; 2] {
            let bits = _mm256_castps_si256(pairs);
            let high = _mm256_and_si256(bits, _mm256_set1_epi32(!0xffff));
            [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits)), _mm256_castsi256_ps(high)]
        }
        fn pack_bf16(low: __m256, high: __m256) -> __m256 {
            let low = _mm256_srli_epi32::<16>(Self(()).bf16_in_high_half(low));
            let high = Self(()).bf16_in_high_half(high);
            _mm256_castsi256_ps(_mm256_blend_epi16::<0b1010_1010>(low, high))
        }
        fn cmp_ge(a: __m256, b: __m256) -> __m256 { _mm256_cmp_ps::<_CMP_GE_OQ>(a, b) }
        fn cmp_eq(a: __m256, b: __m256) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b) }
        fn cmp_ord(a: __m256, b: __m256) -> __m256 { _mm256_cmp_ps::<_CMP_ORD_Q>(a, b) }
        fn and(a: __m256, b: __m256) -> __m256 { _mm256_and_ps(a, b) }
        fn mask_or_zero(mask: __m256, a: __m256) -> __m256 { _mm256_and_ps(mask, a) }
        fn movemask(mask: __m256) -> u32 { _mm256_movemask_ps(mask) as u32 }
    }

    #[inline(always)]
    fn reduce_sum(self, a: __m256) -> f32 {
        self.fold(a, Self::add)
    }

    #[inline(always)]
    fn reduce_max(self, a: __m256) -> f32 {
        self.fold(a, Self::max)
    }

    #[inline(always)]
    fn reduce_sum_bits(self, a: __m256) -> u32 {
        self.fold(a, Self::add_bits).to_bits()
    }

    #[inline(always)]
    unsafe fn load<T: Float>(self, from: *const T) -> __m256 {
        // SAFETY: the caller promises 8 elements of this format; the loads need no alignment.
        unsafe {
            match T::FORMAT {
                Format::F32 => _mm256_loadu_ps(from.cast()),
                Format::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                Format::BF16 => self.widen_bf16(_mm_loadu_si128(from.cast())),
                Format::E4m3 => e4m3::load(self, from.cast(), Self::LANES),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Float>(self, to: *mut T, a: __m256) {
        // SAFETY: the caller promises 8 elements of this format; the stores need no alignment.
        unsafe {
            match T::FORMAT {
                Format::F32 => _mm256_storeu_ps(to.cast(), a),
                Format::F16 => {
                    _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
                }
                Format::BF16 => _mm_storeu_si128(to.cast(), self.round_to_bf16(a)),
                Format::E4m3 => e4m3::store(self, to.cast(), Self::LANES, a),
            }
        }
    }
}
