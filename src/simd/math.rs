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

/// [`exp2`] for `-127 <= x <= 128`. From 127.5 on it is infinite.
#[inline(always)]
pub(crate) fn exp2_in_range<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let [power, r, slope] = reduce(simd, x);
    simd.mul(simd.mul_add(slope, r, simd.splat(1.0)), power)
}

/// `2^round(x)`, the rest `r` of `x`, and `(2^r - 1) / r`.
#[inline(always)]
fn reduce<S: Simd>(simd: S, x: S::Vector) -> [S::Vector; 3] {
    let biased_rounder = simd.splat(BIASED_ROUNDER);
    let rounded = simd.add(x, biased_rounder);
    let r = simd.sub(x, simd.sub(rounded, biased_rounder));
    let [c5, c4, c3, c2, c1] = EXP2_COEFFICIENTS;
    let p = simd.mul_add(simd.splat(c5), r, simd.splat(c4));
    let p = simd.mul_add(p, r, simd.splat(c3));
    let p = simd.mul_add(p, r, simd.splat(c2));
    [simd.bits_to_exponent(rounded), r, simd.mul_add(p, r, simd.splat(c1))]
}

/// NaN stays NaN.
#[inline(always)]
fn clamp<S: Simd>(simd: S, x: S::Vector, least: f32, most: f32) -> S::Vector {
    simd.min(simd.splat(most), simd.max(simd.splat(least), x))
}

/// `x / (1 + 2^exponent)`: `x` times a sigmoid.
#[inline(always)]
pub(crate) fn over_one_plus_exp2<S: Simd>(simd: S, x: S::Vector, exponent: S::Vector) -> S::Vector {
    // Below the lower bound the sum is 1 anyway, and subnormal products are slow.
    let [power, r, slope] = reduce(simd, clamp(simd, exponent, -30.0, 128.0));
    let one = simd.splat(1.0);
    simd.div(x, simd.mul_add(simd.mul_add(slope, r, one), power, one))
}

/// Within 1 part in 10⁶, however small `x` is.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let exponent = simd.mul(x, simd.splat(2.0 * std::f32::consts::LOG2_E));
    let [power, r, slope] = reduce(simd, clamp(simd, exponent, -30.0, 30.0));
    let exp_less_one = simd.mul_add(simd.mul(slope, r), power, simd.sub(power, simd.splat(1.0)));
    simd.div(exp_less_one, simd.add(exp_less_one, simd.splat(2.0)))
}
