//! Turns logits into levels and integer weights, as `selection.rs` defines them, and sums weights
//! exactly in vector lanes.

use crate::ops::random_sample::Selection;
use crate::ops::random_sample::selection::LOWEST_LEVEL;
use crate::simd::Simd;
use crate::simd::math::{ROUNDER, exp2_in_range};
use crate::simd::scalar::Scalar;

/// A weight is summed as two halves of this many bits, because lanes have only 32.
const HALF_BITS: u32 = 20;
/// The weight of the best token.
pub(super) const FULL_WEIGHT: u64 = 1 << (2 * HALF_BITS);

/// Turns the logits of one row into levels.
#[derive(Clone, Copy)]
pub(crate) struct LogitScaler {
    prescale: f32,
    /// The row's maximum times `prescale`.
    shift: f32,
    scale: f32,
}

impl LogitScaler {
    pub(crate) fn new(selection: &Selection, max: f32) -> Self {
        // The prescale is above 1 only at a tiny temperature. If it makes `max` overflow, every
        // lower logit is so far below `max` that its token has no weight, with the prescale or
        // without.
        let prescale =
            if (max * selection.prescale).is_finite() { selection.prescale } else { 1.0 };
        Self { prescale, shift: max * prescale, scale: selection.scale }
    }

    /// Returns the level of each logit. The level never falls as the logit rises, so the tokens at
    /// or above any level form a prefix of the ranking.
    #[inline(always)]
    pub(crate) fn level<S: Simd>(self, simd: S, logit: S::Vector) -> S::Vector {
        let gap = simd.mul_sub(logit, simd.splat(self.prescale), simd.splat(self.shift));
        simd.mul(gap, simd.splat(self.scale))
    }
}

/// Returns the *odds* `2^level`, which are a token's probability relative to the best token's.
#[inline(always)]
pub(crate) fn odds<S: Simd>(simd: S, level: S::Vector) -> S::Vector {
    exp2_in_range(simd, simd.max(simd.splat(LOWEST_LEVEL), level))
}

/// Scales odds from 0 to 1 by 2⁴⁰, and rounds them to the nearest integer, with ties to even.
#[inline(always)]
pub(crate) fn weight_of_odds(odds: f32) -> u64 {
    // Adding 2⁵² rounds to an integer in the low bits. Unlike a cast, this vectorises everywhere.
    const ROUNDER: f64 = (1u64 << 52) as f64;
    let scaled = f64::from(odds) * FULL_WEIGHT as f64;
    (scaled + ROUNDER).to_bits() - ROUNDER.to_bits()
}

#[inline(always)]
pub(crate) fn weight_of_level(level: f32) -> u64 {
    weight_of_odds(odds(Scalar, level))
}

/// Accumulates the exact sum of [`weight_of_odds`] over fewer than 2,048 values.
///
/// Each weight is taken apart as `high * 2²⁰ + low`, where `low` can be negative. Adding `ROUNDER`
/// to a half leaves it as an integer in the float's low bits. So the lanes add bit patterns as
/// integers, and `total` subtracts the patterns of all those rounders.
#[derive(Clone, Copy)]
pub(crate) struct MassLanes<S: Simd> {
    /// Each lane's sum of the bit patterns of `ROUNDER + high`.
    high: S::Vector,
    /// Each lane's sum of the bit patterns of `ROUNDER + low`.
    low: S::Vector,
    /// How many vectors have been added.
    vectors: u32,
}

impl<S: Simd> MassLanes<S> {
    #[inline(always)]
    pub(crate) fn new(simd: S) -> Self {
        Self { high: simd.splat(0.0), low: simd.splat(0.0), vectors: 0 }
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, simd: S, odds: S::Vector) {
        let half_scale = simd.splat((1 << HALF_BITS) as f32);
        let rounder = simd.splat(ROUNDER);
        let high = simd.mul_add(odds, half_scale, rounder);
        let remainder = simd.mul_sub(odds, half_scale, simd.sub(high, rounder));
        self.high = simd.add_bits(self.high, high);
        self.low = simd.add_bits(self.low, simd.mul_add(remainder, half_scale, rounder));
        self.vectors += 1;
    }

    #[inline(always)]
    pub(crate) fn total(self, simd: S) -> u64 {
        let rounders = ROUNDER.to_bits().wrapping_mul(self.vectors * S::LANES as u32);
        let high = simd.reduce_sum_bits(self.high).wrapping_sub(rounders);
        let low = simd.reduce_sum_bits(self.low).wrapping_sub(rounders) as i32;
        (u64::from(high) << HALF_BITS).wrapping_add_signed(low.into())
    }
}
