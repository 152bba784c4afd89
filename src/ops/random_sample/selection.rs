//! A row's settings in the form that every back end computes with.
//!
//! A token's *level* is `(logit - max) / temperature` in powers of two, and its *weight* is
//! `2^level` as an integer, rounded to nearest even with 2⁴⁰ for the best token. A *mass* is a sum
//! of weights. Integer sums do not depend on their order, so however a back end divides a row, it
//! finds the same token.
//!
//! The *ranking* orders a row's tokens by descending logit, and equal logits by ascending index.
//! Top-k, top-p and min-p are the *filters*, and each keeps a prefix of the ranking.

use std::f64::consts::LOG2_E;

/// At this level and below, a weight rounds to zero.
pub(crate) const LOWEST_LEVEL: f32 = -42.0;

/// A number from 0 to 1, in units of 2⁻³².
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fraction(u64);

impl Fraction {
    pub(crate) const ONE: Self = Self(1 << 32);

    /// Converts a value from 0 to 1, rounding up.
    pub(crate) fn new(value: f32) -> Self {
        Self((f64::from(value) * Self::ONE.0 as f64).ceil() as u64)
    }

    /// Makes a fraction that is uniform over (0, 1] if `bits` are uniform.
    pub(crate) fn from_random_bits(bits: u32) -> Self {
        Self(u64::from(bits) + 1)
    }

    /// Makes the fraction `units / 2³²`. `units` must be at most 2³².
    pub(crate) fn from_units(units: u64) -> Self {
        Self(units)
    }

    /// Rounds to the nearest f32, which is 0 only if the fraction is 0.
    pub(crate) fn to_f32(self) -> f32 {
        self.0 as f32 / Self::ONE.0 as f32
    }

    pub(crate) fn units(self) -> u64 {
        self.0
    }

    /// Returns this fraction of `mass`, rounded up. The result is at least 1, so that a draw never
    /// falls on a token without weight.
    pub(crate) fn of(self, mass: u64) -> u64 {
        ((u128::from(mass) * u128::from(self.0)).div_ceil(1 << 32) as u64).max(1)
    }
}

/// How the filters combine into the mass that is drawn from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// The lesser of the top k's mass and `top_p` of the whole row's mass, even if that keeps only
    /// part of a token's weight. This is the rule of `random_sample`.
    Clipped,
    /// The mass of the fewest whole tokens that hold `top_p` of the top k's mass, without the
    /// tokens below `min_p`. This is the rule of `Sampler`.
    Nucleus,
}

/// What a kernel has to do for a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    /// The token is the first one with the highest logit.
    Greedy,
    /// Nothing depends on rank, so the draw walks the tokens by index.
    ByIndex,
    /// The draw follows the ranking, within the prefix that the rule keeps.
    ByRank(Rule),
}

/// One row's temperature, filters and random number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Selection {
    rule: Rule,
    greedy: bool,
    /// The first factor in `level = (logit * prescale - max * prescale) * scale`. It is a power of
    /// two that keeps the difference and `scale` inside f32's normal range at extreme temperatures.
    pub(super) prescale: f32,
    /// The second factor, `log2(e) / (temperature * prescale)`.
    pub(super) scale: f32,
    /// The random number, which says how far into the kept mass the draw falls.
    pub(crate) uniform: Fraction,
    /// How many tokens top-k keeps, if that is fewer than the vocabulary.
    pub(super) top_k: Option<u32>,
    /// The fraction of the mass that top-p keeps, if that is less than 1.
    pub(super) top_p: Option<Fraction>,
    /// `log2(min_p)`, if min-p is on. Tokens below this level are never drawn.
    pub(crate) min_level: Option<f32>,
}

impl Selection {
    pub(crate) fn new(rule: Rule, temperature: f32, uniform: Fraction) -> Self {
        let prescale = match temperature {
            ..1e-30 => (1 << 24) as f32,
            ..=1.0 => 1.0,
            _ => 1.0 / 16.0,
        };
        let scale = (LOG2_E / (f64::from(temperature) * f64::from(prescale))) as f32;
        let greedy = temperature == 0.0;
        Self { rule, greedy, prescale, scale, uniform, top_k: None, top_p: None, min_level: None }
    }

    /// Keeps the best `top_k` tokens. 0 turns the filter off, and 1 makes the draw greedy.
    pub(crate) fn top_k(mut self, top_k: usize, vocabulary: usize) -> Self {
        self.greedy |= top_k == 1;
        self.top_k = (1..vocabulary).contains(&top_k).then_some(top_k as u32);
        self
    }

    pub(crate) fn top_p(mut self, top_p: f32) -> Self {
        self.greedy |= top_p == 0.0;
        self.top_p = (top_p < 1.0).then(|| Fraction::new(top_p));
        self
    }

    pub(crate) fn min_p(mut self, min_p: f32) -> Self {
        self.min_level = (min_p > 0.0).then(|| f64::from(min_p).log2() as f32);
        self
    }

    pub(crate) fn method(&self) -> Method {
        match (self.rule, self.top_k, self.top_p) {
            _ if self.greedy => Method::Greedy,
            (Rule::Nucleus, None, None) => Method::ByIndex,
            (rule, ..) => Method::ByRank(rule),
        }
    }
}
