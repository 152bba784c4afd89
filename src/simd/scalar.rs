//! The vector trait with a single lane. It is the fallback for any processor, and vector kernels
//! also use it to compute on single values.

use half::bf16;

use super::{Float, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalar;

/// Defines inlined methods that get a `self` parameter and ignore it.
macro_rules! plain_ops {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result $body
    )*};
}

impl Simd for Scalar {
    type Vector = f32;
    type Mask = bool;
    const LANES: usize = 1;
    const REGISTERS: usize = 16;
    const SUM_ORDER: &'static [usize] = &[];

    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    plain_ops! {
        fn splat(value: f32) -> f32 { value }
        fn add(a: f32, b: f32) -> f32 { a + b }
        fn sub(a: f32, b: f32) -> f32 { a - b }
        fn mul(a: f32, b: f32) -> f32 { a * b }
        fn mul_add(a: f32, b: f32, c: f32) -> f32 { a.mul_add(b, c) }
        fn mul_sub(a: f32, b: f32, c: f32) -> f32 { a.mul_add(b, -c) }
        fn max(a: f32, b: f32) -> f32 { if a > b { a } else { b } }
        fn min(a: f32, b: f32) -> f32 { if a < b { a } else { b } }
        fn div(a: f32, b: f32) -> f32 { a / b }
        fn deinterleave(a: f32, b: f32) -> [f32; 2] { [a, b] }
        fn interleave(even: f32, odd: f32) -> [f32; 2] { [even, odd] }
        fn reduce_sum4(vectors: [f32; 4]) -> [f32; 4] { vectors }
        fn add_bits(a: f32, b: f32) -> f32 { f32::from_bits(a.to_bits().wrapping_add(b.to_bits())) }
        fn bits_to_exponent(a: f32) -> f32 { f32::from_bits(a.to_bits() << 23) }
        fn unpack_bf16(pairs: f32) -> [f32; 2] {
            [pairs.to_bits() << 16, pairs.to_bits() & 0xffff_0000].map(f32::from_bits)
        }
        fn pack_bf16(low: f32, high: f32) -> f32 {
            let [low, high] = [low, high].map(|value| u32::from(bf16::from_f32(value).to_bits()));
            f32::from_bits(high << 16 | low)
        }
        fn reduce_sum(a: f32) -> f32 { a }
        fn reduce_max(a: f32) -> f32 { a }
        fn reduce_sum_bits(a: f32) -> u32 { a.to_bits() }
        fn cmp_ge(a: f32, b: f32) -> bool { a >= b }
        fn cmp_eq(a: f32, b: f32) -> bool { a == b }
        fn cmp_ord(a: f32, b: f32) -> bool { !a.is_nan() && !b.is_nan() }
        fn and(a: bool, b: bool) -> bool { a & b }
        fn mask_or_zero(mask: bool, a: f32) -> f32 { if mask { a } else { 0.0 } }
        fn movemask(mask: bool) -> u32 { mask.into() }
    }

    #[inline(always)]
    unsafe fn load<T: Float>(self, from: *const T) -> f32 {
        // SAFETY: the caller promises one readable element.
        unsafe { from.read_unaligned() }.widen()
    }

    #[inline(always)]
    unsafe fn store<T: Float>(self, to: *mut T, a: f32) {
        // SAFETY: the caller promises one writable element.
        unsafe { to.write_unaligned(T::round_from(a)) }
    }
}
