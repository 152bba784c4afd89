//! The vector trait with sixteen lanes, on AVX-512 F, BW, DQ and VL. Since Skylake-SP and Zen 4,
//! every processor with AVX-512 has all four.

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::e4m3;
use super::{Float, Format, Simd, register_ops};

/// A token that proves that the processor has those four subsets, and all that `Avx2` needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    #[inline]
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        (present && Avx2::detect().is_some()).then_some(Self(()))
    }

    register_ops! {
        fn widen_bf16(halves: __m256i) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves)))
        }
        // Rounds each lane to bf16, to nearest even. The low half of each result is unspecified.
        fn bf16_in_high_half(a: __m512) -> __m512i {
            let bits = _mm512_castps_si512(a);
            let odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x1_0000));
            let rounded = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
            let rounded = _mm512_mask_add_epi32(rounded, odd, bits, _mm512_set1_epi32(0x8000));
            // Rounding could carry a NaN's payload into its sign, or cut it down to infinity. So a
            // NaN lane keeps its own bits, with the quiet bit set.
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, a);
            _mm512_mask_or_epi32(rounded, nan, bits, _mm512_set1_epi32(0x40_0000))
        }
        fn round_to_bf16(a: __m512) -> __m256i {
            _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(Self(()).bf16_in_high_half(a)))
        }
        fn add_halves(a: __m512) -> __m256 {
            _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a))
        }
        fn round_to_f16(a: __m512) -> __m256i { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a) }
    }
}

impl Simd for Avx512 {
    type Vector = __m512;
    type Mask = __mmask16;
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const SUM_ORDER: &'static [usize] = &[8, 2, 1, 4];

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found each of these features.
        unsafe { enabled(body) }
    }

    register_ops! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn mul_sub(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmsub_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn deinterleave(a: __m512, b: __m512) -> [__m512; 2] {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b)]
        }
        fn interleave(even: __m512, odd: __m512) -> [__m512; 2] {
            let first = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let second = _mm512_add_epi32(first, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(even, first, odd), _mm512_permutex2var_ps(even, second, odd)]
        }
        fn add_bits(a: __m512, b: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }
        fn bits_to_exponent(a: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)))
        }
        fn unpack_bf16(pairs: __m512) -> [__m512; 2] {
            let bits = _mm512_castps_si512(pairs);
            let high = _mm512_and_si512(bits, _mm512_set1_epi32(!0xffff));
            [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits)), _mm512_castsi512_ps(high)]
        }
        fn pack_bf16(low: __m512, high: __m512) -> __m512 {
            let low = _mm512_srli_epi32::<16>(Self(()).bf16_in_high_half(low));
            let high = Self(()).bf16_in_high_half(high);
            _mm512_castsi512_ps(_mm512_mask_blend_epi16(0xaaaa_aaaa, low, high))
        }
        fn reduce_sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn reduce_max(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }
        fn reduce_sum_bits(a: __m512) -> u32 { _mm512_reduce_add_epi32(_mm512_castps_si512(a)) as u32 }
        fn cmp_ge(a: __m512, b: __m512) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_GE_OQ>(a, b) }
        fn cmp_eq(a: __m512, b: __m512) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b) }
        fn cmp_ord(a: __m512, b: __m512) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_ORD_Q>(a, b) }
        fn and(a: __mmask16, b: __mmask16) -> __mmask16 { _kand_mask16(a, b) }
        fn mask_or_zero(mask: __mmask16, a: __m512) -> __m512 { _mm512_maskz_mov_ps(mask, a) }
        fn movemask(mask: __mmask16) -> u32 { _cvtmask16_u32(mask) }
    }

    #[inline(always)]
    fn reduce_sum4(self, [a, b, c, d]: [__m512; 4]) -> [f32; 4] {
        let halved =
            [self.add_halves(a), self.add_halves(b), self.add_halves(c), self.add_halves(d)];
        Avx2::within(self).reduce_sum4(halved)
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        Avx2::within(self).prefetch(address);
    }

    #[inline(always)]
    unsafe fn load<T: Float>(self, from: *const T) -> __m512 {
        // SAFETY: the caller promises 16 elements of this format; the loads need no alignment.
        unsafe {
            match T::FORMAT {
                Format::F32 => _mm512_loadu_ps(from.cast()),
                Format::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
                Format::BF16 => self.widen_bf16(_mm256_loadu_si256(from.cast())),
                Format::E4m3 => e4m3::load(self, from.cast(), Self::LANES),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Float>(self, to: *mut T, a: __m512) {
        // SAFETY: the caller promises 16 elements of this format; the stores need no alignment.
        unsafe {
            match T::FORMAT {
                Format::F32 => _mm512_storeu_ps(to.cast(), a),
                Format::F16 => _mm256_storeu_si256(to.cast(), self.round_to_f16(a)),
                Format::BF16 => _mm256_storeu_si256(to.cast(), self.round_to_bf16(a)),
                Format::E4m3 => e4m3::store(self, to.cast(), Self::LANES, a),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_first<T: Float>(self, from: *const T, count: usize, fill: T) -> __m512 {
        let first = tail_mask(count);
        // SAFETY: masked loads touch only the `count` elements that the caller promises.
        unsafe {
            let loaded = match T::FORMAT {
                Format::F32 => _mm512_maskz_loadu_ps(first, from.cast()),
                Format::F16 => _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first, from.cast())),
                Format::BF16 => self.widen_bf16(_mm256_maskz_loadu_epi16(first, from.cast())),
                Format::E4m3 => e4m3::load(self, from.cast(), count),
            };
            _mm512_mask_mov_ps(self.splat(fill.widen()), first, loaded)
        }
    }

    #[inline(always)]
    unsafe fn store_first<T: Float>(self, to: *mut T, count: usize, a: __m512) {
        let first = tail_mask(count);
        // SAFETY: masked stores touch only the `count` elements that the caller promises.
        unsafe {
            match T::FORMAT {
                Format::F32 => _mm512_mask_storeu_ps(to.cast(), first, a),
                Format::F16 => _mm256_mask_storeu_epi16(to.cast(), first, self.round_to_f16(a)),
                Format::BF16 => _mm256_mask_storeu_epi16(to.cast(), first, self.round_to_bf16(a)),
                Format::E4m3 => e4m3::store(self, to.cast(), count, a),
            }
        }
    }
}

/// The mask of the first `count` lanes.
///
/// The mask passes through inline assembly to hide it from the optimiser. Once the LLVM of Rust
/// 1.95 knows that only one lane is set, it turns a narrowing masked store into a scalar store of
/// the *wide* type, which writes past the row's end.
#[inline(always)]
fn tail_mask(count: usize) -> __mmask16 {
    let mut mask = (1u32 << count) - 1;
    // SAFETY: the assembly is only a comment.
    unsafe {
        std::arch::asm!("/* {0:e} */", inout(reg) mask, options(pure, nomem, nostack, preserves_flags));
    }
    mask as u16
}
