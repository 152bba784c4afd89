//! Exponentials, the sigmoid and `tanh`, built from the vector trait's lane-wise arithmetic so that
//! they give the same bits on every instruction set.

use super::Simd;

/// 1.5 × 2²³. Adding it to a value below 2²² in magnitude rounds that value to an integer, which
/// can then be read from the low bits of the sum.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// [`ROUNDER`] plus the exponent bias of `f32`. Adding it to `x` leaves the exponent field of
/// `2^round(x)` in the low bits of the sum. For `x = -127` that field is 0, which encodes zero.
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

/// [`exp2`] without the clamp, for `-127 <= x <= 128`. The result is infinite from 127.5 on.
#[inline(always)]
pub(crate) fn exp2_in_range<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let [power, r, slope] = reduce(simd, x);
    simd.mul(simd.mul_add(slope, r, simd.splat(1.0)), power)
}

/// Range reduction for `2^x`. With `r = x - round(x)`, it returns `[power, r, slope]`, where
/// `power = 2^round(x)` and `slope ≈ (2^r - 1) / r`. So `2^x ≈ power * (1 + slope * r)`.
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

/// Clamps `x` to `min..=max`. NaN stays NaN.
#[inline(always)]
fn clamp<S: Simd>(simd: S, x: S::Vector, min: f32, max: f32) -> S::Vector {
    simd.min(simd.splat(max), simd.max(simd.splat(min), x))
}

/// Computes `x / (1 + 2^exponent)`, which is `x` times a sigmoid.
#[inline(always)]
pub(crate) fn over_one_plus_exp2<S: Simd>(simd: S, x: S::Vector, exponent: S::Vector) -> S::Vector {
    // Below an exponent of -30 the denominator rounds to 1 anyway, and the clamp avoids subnormal
    // products, which are slow.
    let [power, r, slope] = reduce(simd, clamp(simd, exponent, -30.0, 128.0));
    let one = simd.splat(1.0);
    simd.div(x, simd.mul_add(simd.mul_add(slope, r, one), power, one))
}

/// Computes `tanh(x)` as `(e^2x - 1) / (e^2x + 1)`. The relative error is within 1 part in 10⁶,
/// however small `x` is.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let exponent = simd.mul(x, simd.splat(2.0 * std::f32::consts::LOG2_E));
    let [power, r, slope] = reduce(simd, clamp(simd, exponent, -30.0, 30.0));
    let exp_minus_one = simd.mul_add(simd.mul(slope, r), power, simd.sub(power, simd.splat(1.0)));
    simd.div(exp_minus_one, simd.add(exp_minus_one, simd.splat(2.0)))
}
