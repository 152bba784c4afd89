//! Weighted quickselect within a *window*: tokens that are consecutive in the ranking, held unsorted.
//!
//! ```text
//! best token                                       worst token
//! [ tokens above the window | candidates | tokens below it ]
//! |-------- before ---------|
//! |--------------- through --------------|
//! ```

use std::ops::AddAssign;

/// With fewer candidates than this, sorting them is faster than partitioning them further.
const SORTED_BELOW: usize = 24;

/// The count and mass of a set of tokens, such as a prefix of the ranking or a histogram's bin.
#[derive(Clone, Copy, Default)]
pub(super) struct Prefix {
    pub(super) count: u64,
    pub(super) mass: u64,
}

impl Prefix {
    #[inline(always)]
    pub(super) fn plus(self, other: Self) -> Self {
        Self { count: self.count + other.count, mass: self.mass + other.mass }
    }

    fn of(candidates: &[Candidate]) -> Self {
        Self { count: candidates.len() as u64, mass: candidates.iter().map(|c| c.weight).sum() }
    }

    pub(super) fn reaches(self, goal: Goal) -> bool {
        match goal {
            Goal::Count(count) => self.count >= count.into(),
            Goal::Mass(mass) => self.mass >= mass,
        }
    }
}

impl AddAssign for Prefix {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = self.plus(other);
    }
}

/// Asks for the shortest prefix of the ranking with at least this count or mass. Neither may be 0.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    Count(u32),
    Mass(u64),
}

/// The last token of a prefix of the ranking, and the mass of that prefix.
pub(super) struct Found {
    pub(super) token: u32,
    pub(super) mass: u64,
}

/// Returns a key by which tokens sort in the order of the ranking, best first.
///
/// ```text
/// bits 63..32: the logit, mapped so that a higher one is a lower integer | bits 31..0: the token
/// ```
#[inline(always)]
pub(crate) fn rank_key(token: u32, logit: f32) -> u64 {
    // Adding zero turns -0 into +0, so that the two tie.
    let bits = (logit + 0.0).to_bits();
    let descending = if bits >> 31 == 0 { bits ^ 0x7fff_ffff } else { bits };
    u64::from(descending) << 32 | u64::from(token)
}

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    /// The token's [`rank_key`], whose low half is the token itself.
    key: u64,
    weight: u64,
}

impl Candidate {
    #[inline(always)]
    pub(super) fn new(token: u32, logit: f32, weight: u64) -> Self {
        Self { key: rank_key(token, logit), weight }
    }
}

#[derive(Default)]
pub(super) struct Window {
    candidates: Vec<Candidate>,
    /// The count and mass of the tokens that rank above the window.
    before: Prefix,
    /// The count and mass of the tokens above the window and in it.
    through: Prefix,
}

impl Window {
    /// Replaces the candidates. `gather` must set them to tokens that directly follow the prefix
    /// `before` in the ranking.
    pub(super) fn refill(&mut self, before: Prefix, gather: impl FnOnce(&mut Vec<Candidate>)) {
        gather(&mut self.candidates);
        self.before = before;
        self.through = before.plus(Prefix::of(&self.candidates));
    }

    pub(super) fn clear(&mut self) {
        self.refill(Prefix::default(), Vec::clear);
    }

    /// Returns whether the token at which `goal` is reached lies in the window.
    pub(super) fn holds(&self, goal: Goal) -> bool {
        !self.before.reaches(goal) && self.through.reaches(goal)
    }

    /// Finds the token at which `goal` is reached. This takes linear time, because each iteration
    /// partitions the candidates at their median and keeps only the half that holds the goal.
    ///
    /// A goal beyond the window gives the window's last token, and an empty window gives `None`.
    pub(super) fn find(&mut self, goal: Goal) -> Option<Found> {
        let mut before = self.before;
        let mut rest = &mut self.candidates[..];
        while rest.len() >= SORTED_BELOW {
            let middle = rest.len() / 2;
            rest.select_nth_unstable_by_key(middle, |candidate| candidate.key);
            let (better, worse) = rest.split_at_mut(middle);
            let through_better = before.plus(Prefix::of(better));
            (before, rest) = match through_better.reaches(goal) {
                true => (before, better),
                false => (through_better, worse),
            };
        }
        rest.sort_unstable_by_key(|candidate| candidate.key);
        let mut found = None;
        for candidate in rest {
            before += Prefix { count: 1, mass: candidate.weight };
            found = Some(Found { token: candidate.key as u32, mass: before.mass });
            if before.reaches(goal) {
                break;
            }
        }
        found
    }
}
