//! Functions built from the vector trait, with the same bits on every instruction set.

use super::Simd;

/// Added to a value below 2²² in magnitude, this rounds it to an integer, which then stands in the
/// low bits of the sum.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// A [`ROUNDER`] that leaves the exponent field of `2^round(x)` in the low bits. For -127 that field
/// encodes zero.
pub(crate) const BIASED_ROUNDER: f32 = ROUNDER + 127.0;

/// Coefficients of `(2^r - 1) / r` on [-0.5, 0.5], highest power first, fitted for relative error.
#[expect(clippy::approx_constant, reason = "the fit moves the last one away from ln 2")]
pub(crate) const EXP2_COEFFICIENTS: [f32; 5] =
    [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147];

/// `2^x` for `x <= 0`, within 3 ULP where the result is normal.
///
/// It is exactly 1 at 0, exactly 0 from -127 down to `-inf`, and NaN for NaN.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    exp2_in_range(simd, simd.max(simd.splat(-127.0), x))
}

/// [`exp2`] for `-127 <= x <= 0`.
#[inline(always)]
pub(crate) fn exp2_in_range<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let biased_rounder = simd.splat(BIASED_ROUNDER);
    let rounded = simd.add(x, biased_rounder);
    let r = simd.sub(x, simd.sub(rounded, biased_rounder));
    let [c5, c4, c3, c2, c1] = EXP2_COEFFICIENTS;
    let p = simd.mul_add(simd.splat(c5), r, simd.splat(c4));
    let p = simd.mul_add(p, r, simd.splat(c3));
    let p = simd.mul_add(p, r, simd.splat(c2));
    let p = simd.mul_add(p, r, simd.splat(c1));
    let p = simd.mul_add(p, r, simd.splat(1.0));
    simd.mul(p, simd.bits_to_exponent(rounded))
}
