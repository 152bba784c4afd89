//! What a device reports of a row's unprocessed logits, and the log-probabilities that follow.
//!
//! The softmax's normaliser is an integer mass, so that it is the same on every back end. Each tile
//! sums its tokens' odds relative to its own maximum, in units of 2⁻²³, which needs no earlier pass
//! over the row. The row's mass adds those sums, each scaled by the weight of its tile's maximum,
//! in units of 2⁻³².
//!
//! A report is a sequence of `u32`s, in which logits are the bits of an f32:
//!
//! ```text
//! [ drawn token's logit | max logit | mass, low half | mass, high half | token, logit | ... ]
//! |----------------------------- header -------------------------------|--- alternatives ---|
//! ```
//!
//! The *alternatives* are the row's best tokens, best first. Once no logit above `-inf` is left,
//! the remaining ones have the token `NO_TOKEN`.

use crate::ops::random_sample::NO_TOKEN;

/// The number of `u32`s in a report before its alternatives.
pub(super) const REPORT_HEADER: usize = 4;

/// What the best token adds to a report's mass.
const UNIT_MASS: f64 = (1u64 << 32) as f64;

/// One row's report, as the host reads it.
pub(crate) struct Report<'a> {
    /// The header and the alternatives, as the module's documentation draws them.
    values: &'a [u32],
    /// The natural logarithm of the sum of `exp(logit - max)` over the row.
    log_mass: f64,
}

impl<'a> Report<'a> {
    pub(super) fn new(values: &'a [u32]) -> Self {
        let mass = u64::from(values[3]) << 32 | u64::from(values[2]);
        Self { values, log_mass: (mass as f64 / UNIT_MASS).ln() }
    }

    /// Returns the log-probability of the drawn token.
    pub(crate) fn logprob(&self) -> f32 {
        self.logprob_of(self.values[0])
    }

    pub(crate) fn alternatives(&self) -> Vec<(u32, f32)> {
        let pairs = self.values[REPORT_HEADER..].as_chunks().0.iter();
        let listed = pairs.take_while(|&&[token, _]| token != NO_TOKEN);
        listed.map(|&[token, logit]| (token, self.logprob_of(logit))).collect()
    }

    /// Turns a logit into its log-probability. If the row's maximum is `+inf`, a token at `+inf`
    /// counts as certain, and any other as impossible.
    fn logprob_of(&self, logit_bits: u32) -> f32 {
        match [logit_bits, self.values[1]].map(f32::from_bits) {
            [f32::INFINITY, _] => 0.0,
            [_, f32::INFINITY] => f32::NEG_INFINITY,
            [logit, max] => (f64::from(logit) - f64::from(max) - self.log_mass) as f32,
        }
    }
}
