//! A multiplier for pairs of bf16 values, on AVX-512 BF16. Its instruction, `vdpbf16ps`, does the
//! work of two fused multiply-adds, and treats subnormal inputs and sums as zero.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use half::bf16;

use super::Multiplier;
use crate::simd::avx512::Avx512;

/// A token that proves that the processor has AVX-512 BF16.
#[derive(Clone, Copy)]
pub(super) struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    /// Returns the token if the instruction exists and is faster than widening to `f32`.
    pub(super) fn detect() -> Option<Self> {
        // According to LLVM's scheduling model, Intel's processors with AMX decode the instruction
        // into four micro-operations, which makes it slower than widening. The answer is cached
        // because `cpuid` traps in a virtual machine.
        const AMX_TILE: u32 = 1 << 24;
        static IS_FAST: LazyLock<bool> = LazyLock::new(|| {
            is_x86_feature_detected!("avx512bf16") && __cpuid_count(7, 0).edx & AMX_TILE == 0
        });
        Avx512::detect().filter(|_| *IS_FAST).map(Self)
    }
}

impl Multiplier<bf16> for Avx512Bf16 {
    type Simd = Avx512;
    const DEPTH: usize = 2;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn compile<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,avx512bf16")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found each of these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn add_products(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        // SAFETY: `self` proves that the instruction exists. The transmutes are between vector
        // types of one size, for which every bit pattern is valid.
        unsafe {
            _mm512_dpbf16_ps(
                sums,
                transmute::<__m512, __m512bh>(a),
                transmute::<__m512, __m512bh>(b),
            )
        }
    }

    #[inline(always)]
    unsafe fn load_lanes(self, from: *const bf16) -> __m512 {
        // SAFETY: the caller promises these 32 elements, and the load needs no alignment.
        unsafe { _mm512_loadu_ps(from.cast()) }
    }

    #[inline(always)]
    unsafe fn load_last_lanes(self, from: *const bf16, count: usize) -> __m512 {
        // SAFETY: a masked load touches only the `count` elements that the caller promises.
        unsafe { _mm512_castsi512_ps(_mm512_maskz_loadu_epi16((1 << count) - 1, from.cast())) }
    }
}
