//! Rejection sampling against the drafts' probabilities, as [`Rejection`] defines it.
//!
//! `Sampler::probabilities` is computed here too, since it starts from the same odds as the
//! residual.

use candle_core::Result;

use crate::backend::cpu::{Input, with_float};
use crate::layout::Rows;
use crate::ops::next_tokens::{BAD_PROBABILITIES, Rejection};
use crate::ops::random_sample::Selection;
use crate::ops::random_sample::cpu::passes::{Logits, TILE_LOGITS, for_each_tile};
use crate::ops::random_sample::cpu::weights::{LogitScaler, MassLanes, odds, weight_of_odds};
use crate::ops::random_sample::cpu::{gather, reaches};
use crate::ops::random_sample::selection::{LOWEST_LEVEL, Method};
use crate::simd::row::{Row, RowMut, for_each_span};
use crate::simd::{Float, Simd};

#[derive(Default)]
pub(super) struct Scratch {
    /// The odds that each token has left after the trials so far.
    residual: Vec<f32>,
    /// The probabilities of the draft that is being tried, in f32.
    draft: Vec<f32>,
    /// The mass of each tile of the row that was weighed last, be it the residual or a draft.
    tile_masses: Vec<u64>,
}

impl Scratch {
    /// Returns the node's token, or `BAD_PROBABILITIES`. `drawn` is the token that
    /// `random_sample`'s kernel drew. Where the filters go by rank, that is the last token that
    /// they keep.
    pub(super) fn sample<S: Simd, T: Float>(
        &mut self,
        logits: &Logits<'_, S, T>,
        selection: &Selection,
        drawn: u32,
        rejection: &Rejection,
        probabilities: &Input<'_>,
    ) -> Option<u32> {
        let simd = logits.simd;
        let Self { residual, draft, tile_masses } = self;
        residual.resize(Rows::new(probabilities.layout()).len, 0.0);
        kept_odds(logits, selection, drawn as usize, residual);
        let mut mass = weigh(simd, residual, tile_masses)?;
        for trial in &rejection.trials {
            load(simd, probabilities, trial.row as usize, draft).ok()?;
            let Some(draft_mass @ 1..) = weigh(simd, draft, tile_masses) else {
                return Some(BAD_PROBABILITIES);
            };
            let scale = mass as f32 / draft_mass as f32;
            let at = trial.token as usize;
            if weight_of_odds(residual[at]) > 0
                && trial.uniform * (draft[at] * scale) <= residual[at]
            {
                return Some(trial.token);
            }
            subtract(simd, residual, draft, scale);
            mass = weigh(simd, residual, tile_masses)?;
            if mass == 0 {
                return Some(drawn);
            }
        }
        // Every trial has failed, so the token is drawn from the residual: first its tile, then its
        // place in that tile.
        let mut goal = rejection.residual_uniform.of(mass);
        let first = TILE_LOGITS * tile_masses.iter().position(|&mass| reaches(mass, &mut goal))?;
        let mut weights = residual[first..].iter().map(|&odds| weight_of_odds(odds));
        Some((first + weights.position(|weight| reaches(weight, &mut goal))?) as u32)
    }

    /// Writes the probability of each token that the filters keep into `probabilities`, which must
    /// hold zeros. `last` is the last of those tokens.
    pub(super) fn distribute<S: Simd, T: Float>(
        &mut self,
        logits: &Logits<'_, S, T>,
        selection: &Selection,
        last: u32,
        probabilities: &mut [f32],
    ) -> Option<()> {
        if logits.max == f32::INFINITY || selection.method() == Method::Greedy {
            probabilities[last as usize] = 1.0;
            return Some(());
        }
        kept_odds(logits, selection, last as usize, probabilities);
        let mass = weigh(logits.simd, probabilities, &mut self.tile_masses)? as f32;
        logits.simd.vectorize(
            #[inline(always)]
            move || {
                // This rounds as `weight_of_odds` does, but without the conversion to an integer
                // and back, which does not vectorise.
                for odds in probabilities {
                    *odds = (*odds * (1u64 << 40) as f32).round_ties_even() / mass;
                }
            },
        );
        Some(())
    }
}

/// Sets `values` to one row of the drafts' probabilities, converted to f32.
fn load<S: Simd>(simd: S, input: &Input<'_>, row: usize, values: &mut Vec<f32>) -> Result<()> {
    with_float!(input.dtype(), T => {
        // SAFETY: the only output is a new tensor, so it cannot overlap the probabilities.
        gather(simd, unsafe { input.row::<T>(row) }, values);
        Ok(())
    })
}

/// Sets `out` to the odds of the tokens that the filters keep, and the rest of it to 0. If the
/// filters go by rank, `last` is the kept token that ranks last.
fn kept_odds<S: Simd, T: Float>(
    logits: &Logits<'_, S, T>,
    selection: &Selection,
    last: usize,
    out: &mut [f32],
) {
    let simd = logits.simd;
    let row = logits.row;
    let scaler = LogitScaler::new(selection, logits.max);
    let min_level = selection.min_level.unwrap_or(LOWEST_LEVEL);
    // A token that ties with `last` is kept only if its index is lower, so the tokens after `last`
    // need a strictly higher logit.
    let (min_before, min_after) = match selection.method() {
        Method::ByRank(_) => (row.get(last), row.get(last).next_up()),
        _ => (f32::NEG_INFINITY, f32::NEG_INFINITY),
    };
    out[row.len()..].fill(0.0);
    for (tokens, min_logit) in [(0..last + 1, min_before), (last + 1..row.len(), min_after)] {
        let from = row.part(tokens.start, tokens.len());
        let to = &mut out[tokens];
        simd.vectorize(
            #[inline(always)]
            move || {
                let from = from.dense().expect("strided rows are gathered first");
                let to = RowMut::new(to).part(0, from.len());
                for_each_span::<S>(
                    from.len(),
                    #[inline(always)]
                    |span| {
                        let logit = from.load_or(simd, span, T::NEG_INFINITY);
                        let level = scaler.level(simd, logit);
                        let ranked = simd.cmp_ge(logit, simd.splat(min_logit));
                        let kept = simd.and(ranked, simd.cmp_ge(level, simd.splat(min_level)));
                        to.store(simd, span, simd.mask_or_zero(kept, odds(simd, level)));
                    },
                );
            },
        );
    }
}

/// Sets `tile_masses` to the mass of each tile of `odds`, and returns their sum. Returns `None`
/// unless every value lies from 0 to 1.
fn weigh<S: Simd>(simd: S, odds: &[f32], tile_masses: &mut Vec<u64>) -> Option<u64> {
    tile_masses.resize(odds.len().div_ceil(TILE_LOGITS), 0);
    let masses = &mut tile_masses[..];
    let in_range = simd.vectorize(
        #[inline(always)]
        move || {
            let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
            let all_lanes = simd.cmp_eq(zero, zero);
            let mut in_range = all_lanes;
            for_each_tile(
                Row::new(odds),
                #[inline(always)]
                |index, tile| {
                    let mut lanes = MassLanes::new(simd);
                    for_each_span::<S>(
                        tile.len(),
                        #[inline(always)]
                        |span| {
                            let odds = tile.load(simd, span);
                            let fits = simd.and(simd.cmp_ge(odds, zero), simd.cmp_ge(one, odds));
                            in_range = simd.and(in_range, fits);
                            lanes.add(simd, odds);
                        },
                    );
                    masses[index] = lanes.total(simd);
                },
            );
            simd.movemask(in_range) == simd.movemask(all_lanes)
        },
    );
    in_range.then(|| tile_masses.iter().sum())
}

/// Subtracts `scale` times the draft's probabilities from the residual, and clamps the result at 0.
fn subtract<S: Simd>(simd: S, residual: &mut [f32], draft: &[f32], scale: f32) {
    simd.vectorize(
        #[inline(always)]
        move || {
            for (odds, probability) in residual.iter_mut().zip(draft) {
                *odds = probability.mul_add(-scale, *odds).max(0.0);
            }
        },
    );
}
