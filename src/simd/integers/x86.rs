//! Dot products of bytes on x86-64. With VNNI a quad takes one instruction. Without it, pairs of
//! products are first summed in 16 bits.
//!
//! Each of the four tokens combines one macro for its vector width with one for its products.

use std::arch::x86_64::*;
use std::ops::Range;

use super::{BLOCK, IntegerDot, QUADS, quad};
use crate::simd::avx2::Avx2;
use crate::simd::avx512::Avx512;
use crate::simd::register_ops;

/// The lane-wise operations and loads of `IntegerDot` for AVX-512.
macro_rules! lanes_of_512_bits {
    () => {
        type Simd = Avx512;
        type Ints = __m512i;

        register_ops! {
            fn splat(value: i32) -> __m512i { _mm512_set1_epi32(value) }
            fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
            fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
            fn shift_left(a: __m512i, bits: u32) -> __m512i {
                _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
            }
            fn shift_right(a: __m512i, bits: u32) -> __m512i {
                _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
            }
            fn to_floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
            fn as_floats(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
            fn look_up(table: &[u8; 16], codes: __m512i) -> __m512i {
                _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(*table)), codes)
            }
        }

        #[inline(always)]
        fn load_quads(self, bytes: &[u8]) -> __m512i {
            // SAFETY: `self` proves that the instruction exists, and slicing checks that the bytes
            // that it reads are in bounds.
            unsafe { _mm512_loadu_si512(bytes[..64].as_ptr().cast()) }
        }

        #[inline(always)]
        fn load_signed_bytes(self, bytes: &[u8]) -> __m512i {
            // SAFETY: `self` proves that the instructions exist, and slicing checks that the bytes
            // that they read are in bounds.
            unsafe { _mm512_cvtepi8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast())) }
        }
    };
}

/// The lane-wise operations and loads of `IntegerDot` for AVX2.
macro_rules! lanes_of_256_bits {
    () => {
        type Simd = Avx2;
        type Ints = __m256i;

        register_ops! {
            fn splat(value: i32) -> __m256i { _mm256_set1_epi32(value) }
            fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
            fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
            fn shift_left(a: __m256i, bits: u32) -> __m256i {
                _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
            }
            fn shift_right(a: __m256i, bits: u32) -> __m256i {
                _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
            }
            fn to_floats(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
            fn as_floats(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
            fn look_up(table: &[u8; 16], codes: __m256i) -> __m256i {
                _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(*table)), codes)
            }
        }

        #[inline(always)]
        fn load_quads(self, bytes: &[u8]) -> __m256i {
            // SAFETY: `self` proves that the instruction exists, and slicing checks that the bytes
            // that it reads are in bounds.
            unsafe { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) }
        }

        #[inline(always)]
        fn load_signed_bytes(self, bytes: &[u8]) -> __m256i {
            // SAFETY: `self` proves that the instructions exist, and slicing checks that the bytes
            // that they read are in bounds.
            unsafe { _mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes[..8].as_ptr().cast())) }
        }
    };
}

/// `add_products` for VNNI, whose `dpbusd` multiplies unsigned by signed bytes and adds each lane's
/// four products in 32 bits. `max_quads` stays 1, so a call has a single quad.
macro_rules! products_in_one_instruction {
    ($dpbusd:ident) => {
        #[inline(always)]
        fn add_products(
            self,
            sums: Self::Ints,
            codes: &[Self::Ints; QUADS],
            _: u32,
            x: &[i8; BLOCK],
            quads: Range<usize>,
        ) -> Self::Ints {
            // SAFETY: `self` proves that the instruction exists, and it touches no memory.
            unsafe { $dpbusd(sums, codes[quads.start], self.splat(quad(x, quads.start))) }
        }
    };
}

/// `add_products` without VNNI.
///
/// `maddubs` multiplies unsigned by signed bytes and adds pairs of products in 16 bits, where it
/// saturates. So a call sums only as many quads as always fit in 16 bits. Unsigned codes of 8 bits
/// would overflow even one pair. They are therefore taken as signed, and their signs are moved to
/// `x`, which leaves magnitudes of at most 128.
macro_rules! products_in_pairs {
    ($maddubs:ident, $add_16:ident, $madd:ident, $add_32:ident, $abs:ident, $with_signs:ident) => {
        const SIGNED_CODES: bool = true;

        #[inline(always)]
        fn max_quads(bits: u32) -> usize {
            let largest_code = if bits == 8 { 128 } else { (1 << bits) - 1 };
            QUADS.min(i16::MAX as usize / (2 * largest_code * 127))
        }

        #[inline(always)]
        fn add_products(
            self,
            sums: Self::Ints,
            codes: &[Self::Ints; QUADS],
            bits: u32,
            x: &[i8; BLOCK],
            quads: Range<usize>,
        ) -> Self::Ints {
            let mut pairs = self.splat(0);
            // SAFETY: `self` proves that the instructions exist, and they touch no memory.
            unsafe {
                for index in quads {
                    let x = self.splat(quad(x, index));
                    let codes = codes[index];
                    let products = match bits {
                        8 => $maddubs($abs(codes), $with_signs(x, codes)),
                        _ => $maddubs(codes, x),
                    };
                    pairs = $add_16(pairs, products);
                }
                // Multiplying by ones adds the two 16-bit sums of each lane in 32 bits.
                $add_32(sums, $madd(pairs, self.splat(0x0001_0001)))
            }
        }
    };
}

/// Negates the bytes of `x` where those of `signs` are negative.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn with_signs_512(x: __m512i, signs: __m512i) -> __m512i {
    _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), x)
}

/// Declares the token `$name`, and implements `IntegerDot` for it with `$methods`. The token proves
/// that the processor has `$simd` and, if one is given, `$extension`. `$features` lists the target
/// features that its kernels are compiled with.
macro_rules! token {
    ($name:ident($simd:ident) $(with $extension:tt)?, $features:literal, { $($methods:tt)* }) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name($simd);

        impl $name {
            #[inline]
            pub(super) fn detect() -> Option<Self> {
                $simd::detect()$(.filter(|_| is_x86_feature_detected!($extension)))?.map(Self)
            }
        }

        impl IntegerDot for $name {
            $($methods)*

            #[inline(always)]
            fn simd(self) -> $simd {
                self.0
            }

            #[inline(always)]
            fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                fn enabled<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: `detect` found each of these features.
                unsafe { enabled(body) }
            }
        }
    };
}

token!(
    Avx512Vnni(Avx512) with "avx512vnni",
    "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,avx512vnni",
    {
        lanes_of_512_bits!();
        products_in_one_instruction!(_mm512_dpbusd_epi32);
    }
);

token!(Avx512Pairs(Avx512), "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c", {
    lanes_of_512_bits!();
    products_in_pairs!(
        _mm512_maddubs_epi16,
        _mm512_add_epi16,
        _mm512_madd_epi16,
        _mm512_add_epi32,
        _mm512_abs_epi8,
        with_signs_512
    );
});

token!(AvxVnni(Avx2) with "avxvnni", "avx2,fma,f16c,avxvnni", {
    lanes_of_256_bits!();
    products_in_one_instruction!(_mm256_dpbusd_avx_epi32);
});

token!(Avx2Pairs(Avx2), "avx2,fma,f16c", {
    lanes_of_256_bits!();
    products_in_pairs!(
        _mm256_maddubs_epi16,
        _mm256_add_epi16,
        _mm256_madd_epi16,
        _mm256_add_epi32,
        _mm256_abs_epi8,
        _mm256_sign_epi8
    );
});
