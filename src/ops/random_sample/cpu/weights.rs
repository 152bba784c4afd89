//! From logits to levels and integer weights, as `selection.rs` defines them.

use crate::ops::random_sample::Selection;
use crate::ops::random_sample::selection::LOWEST_LEVEL;
use crate::simd::Simd;
use crate::simd::math::{ROUNDER, exp2_in_range};
use crate::simd::scalar::Scalar;

/// A weight is summed as two halves of this many bits, because lanes have only 32.
const HALF_BITS: u32 = 20;
/// The weight of the best token.
pub(super) const FULL_WEIGHT: u64 = 1 << (2 * HALF_BITS);

#[derive(Clone, Copy)]
pub(crate) struct Weigher {
    prescale: f32,
    shift: f32,
    scale: f32,
}

impl Weigher {
    pub(crate) fn new(selection: &Selection, max: f32) -> Self {
        // Only a tiny temperature scales up. If `max` is too large for that, so is every gap below
        // it: the other tokens have no weight either way.
        let prescale =
            if (max * selection.prescale).is_finite() { selection.prescale } else { 1.0 };
        Self { prescale, shift: max * prescale, scale: selection.scale }
    }

    /// It never falls as the logit rises, so "at least this level" is a prefix of the ranking.
    #[inline(always)]
    pub(crate) fn level<S: Simd>(self, simd: S, logit: S::Vector) -> S::Vector {
        let gap = simd.mul_sub(logit, simd.splat(self.prescale), simd.splat(self.shift));
        simd.mul(gap, simd.splat(self.scale))
    }
}

/// `2^level`: the probability relative to the best token's.
#[inline(always)]
pub(crate) fn odds<S: Simd>(simd: S, level: S::Vector) -> S::Vector {
    exp2_in_range(simd, simd.max(simd.splat(LOWEST_LEVEL), level))
}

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

/// The exact sum of [`weight_of_odds`] over fewer than 2,048 values.
#[derive(Clone, Copy)]
pub(crate) struct MassLanes<S: Simd> {
    /// Sums of the bit patterns of `ROUNDER + half`.
    high: S::Vector,
    low: S::Vector,
    vectors: u32,
}

impl<S: Simd> MassLanes<S> {
    #[inline(always)]
    pub(crate) fn new(simd: S) -> Self {
        Self { high: simd.splat(0.0), low: simd.splat(0.0), vectors: 0 }
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, simd: S, odds: S::Vector) {
        let (half, rounder) = (simd.splat((1 << HALF_BITS) as f32), simd.splat(ROUNDER));
        let high = simd.mul_add(odds, half, rounder);
        let remainder = simd.mul_sub(odds, half, simd.sub(high, rounder));
        self.high = simd.add_bits(self.high, high);
        self.low = simd.add_bits(self.low, simd.mul_add(remainder, half, rounder));
        self.vectors += 1;
    }

    #[inline(always)]
    pub(crate) fn total(self, simd: S) -> u64 {
        let rounders = ROUNDER.to_bits().wrapping_mul(self.vectors * S::LANES as u32);
        let high = simd.sum_lane_bits(self.high).wrapping_sub(rounders);
        let low = simd.sum_lane_bits(self.low).wrapping_sub(rounders) as i32;
        (u64::from(high) << HALF_BITS).wrapping_add_signed(low.into())
    }
}
