//! Sampling by sorting, in f64, and rows of logits that reach each path of the real thing.

use candle_decode::sampler::Draw;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::data::normal_values;

/// A decision whose two sides are closer than this, relatively, is left to rounding.
const MARGIN: f64 = 2e-6;

pub struct Ranked {
    /// The tokens above `-inf`, best first.
    pub tokens: Vec<u32>,
    /// Relative to the best token's.
    odds: Vec<f64>,
    cumulative: Vec<f64>,
}

fn running_sums(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let sums = values.scan(0.0, |sum, value| {
        *sum += value;
        Some(*sum)
    });
    sums.collect()
}

/// The first index at which `cumulative` reaches `goal`, unless that is left to rounding.
fn first_reaching(cumulative: &[f64], goal: f64) -> Option<usize> {
    let at = |goal: f64| cumulative.partition_point(|&sum| sum < goal).min(cumulative.len() - 1);
    Some(at(goal)).filter(|_| at(goal * (1.0 - MARGIN)) == at(goal * (1.0 + MARGIN)))
}

impl Ranked {
    /// `temperature` is above 0.
    pub fn new(logits: &[f64], temperature: f32) -> Self {
        let logit = |token: &u32| logits[*token as usize];
        let mut tokens: Vec<u32> =
            (0..logits.len() as u32).filter(|token| logit(token).is_finite()).collect();
        tokens.sort_by(|a, b| logit(b).partial_cmp(&logit(a)).unwrap());
        let odds = tokens
            .iter()
            .map(|token| ((logit(token) - logit(&tokens[0])) / f64::from(temperature)).exp());
        let odds: Vec<f64> = odds.collect();
        Self { tokens, cumulative: running_sums(odds.iter().copied()), odds }
    }

    fn mass_of_top(&self, count: usize) -> f64 {
        self.cumulative[count.min(self.tokens.len()) - 1]
    }

    /// `random_sample`'s rule.
    pub fn clipped(&self, draw: &Draw) -> Option<u32> {
        if draw.top_p == 0.0 || draw.top_k <= 1 {
            return Some(self.tokens[0]);
        }
        let limit =
            self.mass_of_top(draw.top_k).min(f64::from(draw.top_p) * self.mass_of_top(usize::MAX));
        Some(self.tokens[first_reaching(&self.cumulative, f64::from(draw.uniform) * limit)?])
    }

    /// `Sampler`'s rule. Without top-k and top-p it walks the tokens by index.
    pub fn nucleus(
        &self,
        top_k: Option<usize>,
        top_p: f32,
        min_p: f32,
        uniform: f64,
    ) -> Option<u32> {
        let mut kept = top_k.unwrap_or(usize::MAX).min(self.tokens.len());
        if top_p < 1.0 {
            kept = 1 + first_reaching(
                &self.cumulative[..kept],
                f64::from(top_p) * self.mass_of_top(kept),
            )?;
        }
        let likely = |slack: f64| {
            self.odds[..kept].partition_point(|&odds| odds >= f64::from(min_p) * slack)
        };
        if likely(1.0 - MARGIN) != likely(1.0 + MARGIN) {
            return None;
        }
        let mut order: Vec<usize> = (0..likely(1.0)).collect();
        if top_k.is_none() && top_p == 1.0 {
            order.sort_by_key(|&rank| self.tokens[rank]);
        }
        let cumulative = running_sums(order.iter().map(|&rank| self.odds[rank]));
        Some(self.tokens[order[first_reaching(&cumulative, uniform * cumulative.last()?)?]])
    }
}

pub const SHAPES: usize = 7;

/// Flat, wide, peaked, clustered at the front, full of ties, constant, and mostly banned.
pub fn shaped_row(shape: usize, vocabulary: usize, seed: u64) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let spared = rng.random_range(0..vocabulary);
    let logits =
        normal_values(vocabulary, 1.0, seed).into_iter().enumerate().map(|(token, value)| {
            match shape {
                0 => value,
                1 => 4.0 * value,
                2 => value - 1.5 * rng.random_range(1e-6f32..1.0).ln(),
                3 => 0.3 * value - 1.3 * (token as f32 + 1.0).ln(),
                4 => value.round(),
                5 => -3.0,
                _ if token == spared || rng.random_ratio(1, 200) => value,
                _ => f32::NEG_INFINITY,
            }
        });
    logits.collect()
}
