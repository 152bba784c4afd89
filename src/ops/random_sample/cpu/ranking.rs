//! Finds a place in a row's ranking without sorting the row.
//!
//! At least `n` tokens reach the `n`-th highest tile maximum, and usually few more do. These tokens
//! are the *head*, and for a model's logits nearly every goal lies among them. In a *flat* row, the
//! mass is spread over too many tokens for that. A histogram of levels then tells which bin holds
//! the goal, and only that bin's tokens are gathered.

use super::passes::Logits;
use super::weights::{FULL_WEIGHT, LogitScaler};
use super::window::{Found, Goal, Prefix, Window};
use crate::ops::random_sample::selection::LOWEST_LEVEL;
use crate::simd::scalar::Scalar;
use crate::simd::{Float, Simd};

/// A row of up to this many logits is gathered whole, which costs less than a histogram.
const MAX_GATHERED_WHOLE: usize = 1024;
/// A row counts as flat if its tile maxima alone weigh more than this many times the best token.
const FLAT_THRESHOLD: u64 = 16;

#[derive(Default)]
pub(super) struct Scratch {
    /// The tokens from the ranking's `head_level` up.
    head: Window,
    /// The tokens of the histogram bin that was gathered last.
    bin: Window,
    /// The size of each bin of levels. It stays empty until a goal needs it.
    histogram: Vec<Prefix>,
    /// A copy of the row's tile maxima, which the search for the `n`-th highest reorders.
    tile_maxima: Vec<f32>,
}

/// The search in one row. What it gathers for one goal is kept for the next.
pub(super) struct Ranking<'a, S, T> {
    logits: &'a Logits<'a, S, T>,
    scaler: LogitScaler,
    scratch: &'a mut Scratch,
    /// The head holds every token from this level up. It is `+inf` until a head is gathered.
    head_level: f32,
}

impl<'a, S: Simd, T: Float> Ranking<'a, S, T> {
    pub(super) fn new(
        logits: &'a Logits<'a, S, T>,
        scaler: LogitScaler,
        scratch: &'a mut Scratch,
    ) -> Self {
        scratch.head.clear();
        scratch.bin.clear();
        scratch.histogram.clear();
        Self { logits, scaler, scratch, head_level: f32::INFINITY }
    }

    /// Returns the mass of the whole row if the row looks flat. It comes from the histogram, which
    /// the goals in such a row will need anyway.
    pub(super) fn mass_if_flat(&mut self) -> Option<u64> {
        let flat = self.logits.mass_of_tile_maxima(self.scaler) > FLAT_THRESHOLD * FULL_WEIGHT;
        flat.then(|| {
            self.logits.histogram(self.scaler, false, &mut self.scratch.histogram);
            self.scratch.histogram.iter().map(|bin| bin.mass).sum()
        })
    }

    /// Finds the shortest prefix of the ranking that reaches `goal`.
    ///
    /// Only the first goal in a row may be a count, because a histogram that was built for a mass
    /// has no counts. A count beyond the tokens that have weight gives the mass of the whole row.
    pub(super) fn find(&mut self, goal: Goal) -> Option<Found> {
        let tiles = self.logits.tile_maxima.len();
        let head_sizes = match goal {
            Goal::Count(count) => [count as usize; 3],
            // How many tokens a mass takes is unknown, so the head grows until it is enough.
            Goal::Mass(_) => [tiles / 16, tiles / 4, tiles * 3 / 4],
        };
        for head_tiles in head_sizes {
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

    /// Returns whether the head can answer `goal`. A head that reaches down to the lowest level can
    /// answer any goal, since it has every token with weight.
    fn head_holds(&self, goal: Goal) -> bool {
        self.head_level == LOWEST_LEVEL || self.scratch.head.holds(goal)
    }

    /// Widens the head to the `tiles`-th highest tile maximum, so that it has at least `tiles`
    /// tokens, or all that have weight. A short row is gathered whole instead. In any other row,
    /// nothing changes if `tiles` is 0 or more than the row has.
    fn widen_head(&mut self, tiles: usize) {
        let logits = self.logits;
        let scaler = self.scaler;
        let level = if logits.len() <= MAX_GATHERED_WHOLE {
            LOWEST_LEVEL
        } else if (1..=logits.tile_maxima.len()).contains(&tiles) {
            let maxima = &mut self.scratch.tile_maxima;
            logits.tile_maxima.clone_into(maxima);
            let (_, &mut logit, _) =
                maxima.select_nth_unstable_by(tiles - 1, |a, b| b.total_cmp(a));
            scaler.level(Scalar, logit).max(LOWEST_LEVEL)
        } else {
            return;
        };
        if level < self.head_level {
            self.head_level = level;
            let gather = |found: &mut _| logits.gather_from_level(scaler, level, found);
            self.scratch.head.refill(Prefix::default(), gather);
        }
    }

    /// Gathers the bin that holds `goal`, or the last bin with weight if the goal lies beyond them
    /// all.
    fn gather_bin(&mut self, goal: Goal) -> Option<()> {
        let Scratch { histogram, bin: window, .. } = self.scratch;
        if histogram.is_empty() {
            let needs_counts = matches!(goal, Goal::Count(_));
            self.logits.histogram(self.scaler, needs_counts, histogram);
        }
        let mut through = Prefix::default();
        let mut found = None;
        for (bin, &size) in histogram.iter().enumerate().filter(|bin| bin.1.mass > 0) {
            found = Some((bin, through));
            through += size;
            if through.reaches(goal) {
                break;
            }
        }
        let (bin, before) = found?;
        window.refill(before, |found| self.logits.gather_bin(self.scaler, bin, found));
        Some(())
    }
}
