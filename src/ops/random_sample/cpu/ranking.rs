//! Finds a place in a row's ranking without sorting the row.
//!
//! At least `n` tokens reach the `n`-th highest tile maximum, and usually few more. That *head*
//! answers nearly every question about a model's logits. For a flat row, a histogram of levels names
//! the one bin that holds the answer.

use super::passes::Logits;
use super::weights::{FULL_WEIGHT, Weigher};
use super::window::{Found, Goal, Prefix, Window};
use crate::ops::random_sample::selection::LOWEST_LEVEL;
use crate::simd::scalar::Scalar;
use crate::simd::{Float, Simd};

/// Gathering a row this short costs less than a histogram.
const GATHERED_WHOLE: usize = 1024;
/// A row is taken for flat when its tile maxima alone weigh this many times the best token.
const FLAT_FROM: u64 = 16;

#[derive(Default)]
pub(super) struct Scratch {
    head: Window,
    bin: Window,
    /// Empty until a question needs it.
    histogram: Vec<Prefix>,
    tile_maxima: Vec<f32>,
}

pub(super) struct Ranking<'a, S, T> {
    logits: &'a Logits<'a, S, T>,
    weigher: Weigher,
    scratch: &'a mut Scratch,
    /// The head is every token from this level up.
    head_level: f32,
}

impl<'a, S: Simd, T: Float> Ranking<'a, S, T> {
    pub(super) fn new(
        logits: &'a Logits<'a, S, T>,
        weigher: Weigher,
        scratch: &'a mut Scratch,
    ) -> Self {
        scratch.head.clear();
        scratch.bin.clear();
        scratch.histogram.clear();
        Self { logits, weigher, scratch, head_level: f32::INFINITY }
    }

    /// The mass of the whole row if it looks flat, from the histogram that its goals will need anyway.
    pub(super) fn mass_if_flat(&mut self) -> Option<u64> {
        let flat = self.logits.mass_of_tile_maxima(self.weigher) > FLAT_FROM * FULL_WEIGHT;
        flat.then(|| {
            self.logits.histogram(self.weigher, false, &mut self.scratch.histogram);
            self.scratch.histogram.iter().map(|bin| bin.mass).sum()
        })
    }

    /// Only the first question may be a count. One beyond the tokens that have weight gives the mass of
    /// the whole row.
    pub(super) fn find(&mut self, goal: Goal) -> Option<Found> {
        let tiles = self.logits.tile_maxima.len();
        let heads = match goal {
            Goal::Count(count) => [count as usize; 3],
            // How many tokens a mass takes is unknown, so the head grows until it is enough.
            Goal::Mass(_) => [tiles / 16, tiles / 4, tiles * 3 / 4],
        };
        for head_tiles in heads {
            if !self.head_holds(goal) && self.scratch.histogram.is_empty() {
                self.widen_head(head_tiles);
            }
        }
        if self.head_holds(goal) {
            return self.scratch.head.find(goal);
        }
        if !self.scratch.bin.holds(goal) {
            self.gather_bin(goal)?;
        }
        self.scratch.bin.find(goal)
    }

    fn head_holds(&self, goal: Goal) -> bool {
        self.head_level == LOWEST_LEVEL || self.scratch.head.holds(goal)
    }

    /// Makes the head at least `tiles` tokens long, if the row has that many tiles.
    fn widen_head(&mut self, tiles: usize) {
        let (logits, weigher) = (self.logits, self.weigher);
        let level = if logits.len() <= GATHERED_WHOLE {
            LOWEST_LEVEL
        } else if (1..=logits.tile_maxima.len()).contains(&tiles) {
            let maxima = &mut self.scratch.tile_maxima;
            logits.tile_maxima.clone_into(maxima);
            let (_, &mut logit, _) =
                maxima.select_nth_unstable_by(tiles - 1, |a, b| b.total_cmp(a));
            weigher.level(Scalar, logit).max(LOWEST_LEVEL)
        } else {
            return;
        };
        if level < self.head_level {
            self.head_level = level;
            let gather = |found: &mut _| logits.gather_from_level(weigher, level, found);
            self.scratch.head.refill(Prefix::default(), gather);
        }
    }

    /// Gathers the bin that holds `goal`, or else the last that has weight.
    fn gather_bin(&mut self, goal: Goal) -> Option<()> {
        let Scratch { histogram, bin: window, .. } = self.scratch;
        if histogram.is_empty() {
            self.logits.histogram(self.weigher, matches!(goal, Goal::Count(_)), histogram);
        }
        let (mut through, mut found) = (Prefix::default(), None);
        for (bin, &size) in histogram.iter().enumerate().filter(|bin| bin.1.mass > 0) {
            found = Some((bin, through));
            through += size;
            if through.reaches(goal) {
                break;
            }
        }
        let (bin, before) = found?;
        window.refill(before, |found| self.logits.gather_bin(self.weigher, bin, found));
        Some(())
    }
}
