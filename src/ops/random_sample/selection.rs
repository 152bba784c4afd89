//! A row's settings in the form that every back end computes with.
//!
//! A token's *level* is `(logit - max) / temperature` in powers of two, and its *weight* is
//! `2^level` as an integer, rounded to nearest even with 2⁴⁰ for the best token. A *mass* is a sum of
//! weights. Integer sums do not depend on their order, so however a back end splits a row, it finds
//! the same token.

use std::f64::consts::LOG2_E;

/// At this level and below, a weight rounds to zero.
pub(crate) const LOWEST_LEVEL: f32 = -42.0;

/// A number from 0 to 1, in units of 2⁻³².
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fraction(u64);

impl Fraction {
    pub(crate) const ONE: Self = Self(1 << 32);

    pub(crate) fn new(value: f32) -> Self {
        Self((f64::from(value) * Self::ONE.0 as f64).ceil() as u64)
    }

    /// Uniform over (0, 1] if `bits` are uniform.
    pub(crate) fn from_random_bits(bits: u32) -> Self {
        Self(u64::from(bits) + 1)
    }

    /// `units` is at most 2³².
    pub(crate) fn from_units(units: u64) -> Self {
        Self(units)
    }

    /// Rounded to nearest, so 0 only if the fraction is.
    pub(crate) fn to_f32(self) -> f32 {
        self.0 as f32 / Self::ONE.0 as f32
    }

    pub(crate) fn units(self) -> u64 {
        self.0
    }

    /// This fraction of `mass`, rounded up, and at least 1 so that it never falls on a token
    /// without weight.
    pub(crate) fn of(self, mass: u64) -> u64 {
        ((u128::from(mass) * u128::from(self.0)).div_ceil(1 << 32) as u64).max(1)
    }
}

/// How the filters combine into the mass that is drawn from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// The lesser of the top k's mass and `top_p` of the whole row's, even if that cuts a token.
    Clipped,
    /// The fewest whole tokens that hold `top_p` of the top k's mass, less those below `min_p`.
    Nucleus,
}

/// What a kernel has to do for a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    Greedy,
    /// Nothing depends on rank, so the draw walks the tokens by index.
    ByIndex,
    ByRank(Rule),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Selection {
    rule: Rule,
    greedy: bool,
    /// `level = (logit * prescale - max * prescale) * scale`. The prescale is a power of two that
    /// keeps the difference and `scale` inside f32's normal range at extreme temperatures.
    pub(super) prescale: f32,
    pub(super) scale: f32,
    pub(crate) uniform: Fraction,
    /// Less than the vocabulary.
    pub(super) top_k: Option<u32>,
    /// Less than 1.
    pub(super) top_p: Option<Fraction>,
    /// `log2(min_p)`: tokens below this level are never drawn.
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

    /// 0 is off.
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
