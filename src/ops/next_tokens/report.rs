//! What a device reports of a row's unprocessed logits, and the log-probabilities that follow.
//!
//! The normaliser is an integer, so that it is the same on every back end. Each tile sums its tokens'
//! odds against its own maximum, in steps of 2⁻²³, which needs no earlier pass over the row. The
//! row's mass adds those sums, each scaled by the weight of its tile's maximum, in steps of 2⁻³².

use crate::ops::random_sample::NO_TOKEN;

/// The words of a report before its alternatives: the token's logit, the maximum, and two for the mass.
pub(super) const REPORT_HEADER: usize = 4;

/// The mass of the best token.
const UNIT_MASS: f64 = (1u64 << 32) as f64;

pub(crate) struct Report<'a> {
    /// The drawn token's logit, the maximum, and the halves of the mass, low first. Then each
    /// alternative's token and logit, or `NO_TOKEN` once nothing is left above `-inf`.
    words: &'a [u32],
    log_mass: f64,
}

impl<'a> Report<'a> {
    pub(super) fn new(words: &'a [u32]) -> Self {
        let mass = u64::from(words[3]) << 32 | u64::from(words[2]);
        Self { words, log_mass: (mass as f64 / UNIT_MASS).ln() }
    }

    pub(crate) fn logprob(&self) -> f32 {
        self.logprob_of(self.words[0])
    }

    pub(crate) fn alternatives(&self) -> Vec<(u32, f32)> {
        let pairs = self.words[REPORT_HEADER..].as_chunks().0.iter();
        let listed = pairs.take_while(|&&[token, _]| token != NO_TOKEN);
        listed.map(|&[token, logit]| (token, self.logprob_of(logit))).collect()
    }

    fn logprob_of(&self, logit_bits: u32) -> f32 {
        match [logit_bits, self.words[1]].map(f32::from_bits) {
            [f32::INFINITY, _] => 0.0,
            [_, f32::INFINITY] => f32::NEG_INFINITY,
            [logit, max] => (f64::from(logit) - f64::from(max) - self.log_mass) as f32,
        }
    }
}
