//! `vdpbf16ps`, which does the work of two fused multiply-adds. It takes subnormal inputs and sums as zero.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use half::bf16;

use super::Multiplier;
use crate::simd::avx512::Avx512;

#[derive(Clone, Copy)]
pub(super) struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub(super) fn detect() -> Option<Self> {
        // Intel's processors with AMX split the instruction into four operations, by LLVM's scheduling
        // model, so that it is slower than widening. `cpuid` traps in a virtual machine, so it runs once.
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
        // SAFETY: `self` proves that the instruction exists, and any bits are a vector of either type.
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
