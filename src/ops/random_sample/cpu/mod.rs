//! The CPU kernel of `random_sample`. Threads divide the rows, and one thread does all of a row.
//!
//! A first pass finds the maximum of each tile, which tells the later passes what they can skip.
//! `draw` then finds the token by the method that the row's selection needs.

pub(crate) mod passes;
mod ranking;
pub(crate) mod weights;
pub(crate) mod window;

use candle_core::{Result, WithDType};

use self::passes::{Logits, TILE_LOGITS};
use self::ranking::Ranking;
use self::weights::LogitScaler;
use self::window::Goal;
use super::selection::{LOWEST_LEVEL, Method};
use super::{NO_TOKEN, Rule, Selection};
use crate::backend::cpu::{Input, Kept, NewOutput, parallel_for, with_float};
use crate::layout::Rows;
use crate::simd::dispatch::{InstructionSet, Kernel};
use crate::simd::row::{Row, RowMut};
use crate::simd::{Float, Simd};

/// The cost of one logit for [`parallel_for`], which counts the bytes that a copy would move in that time.
pub(crate) const WORK_PER_LOGIT: usize = 4;

/// Buffers that a thread keeps between calls, so that sampling allocates nothing once it is warm.
#[derive(Default)]
struct Scratch {
    /// The contiguous copy of a row whose stride is not 1.
    gathered: Vec<f32>,
    tile_maxima: Vec<f32>,
    draw: DrawScratch,
}

/// The buffers that [`draw`] reuses from row to row.
#[derive(Default)]
pub(crate) struct DrawScratch {
    tile_masses: Vec<u64>,
    ranking: ranking::Scratch,
}

pub(super) fn run(
    tokens: &NewOutput<'_>,
    logits: &Input<'_>,
    selections: &[Selection],
) -> Result<()> {
    with_float!(logits.dtype(), T => sample_rows::<T>(tokens, logits, selections))
}

fn sample_rows<T: Float + WithDType>(
    tokens: &NewOutput<'_>,
    logits: &Input<'_>,
    selections: &[Selection],
) -> Result<()> {
    let rows = Rows::new(logits.layout());
    tokens.expect::<u32>()?;
    assert_eq!(tokens.layout().contiguous_offsets(), Some((0, rows.count)));
    let set = InstructionSet::active();
    parallel_for(rows.count, rows.count * rows.len * WORK_PER_LOGIT, |range| {
        let mut scratch = Kept::<Scratch>::take();
        for index in range {
            // SAFETY: the only output is a new tensor, so it cannot overlap the logits.
            let row = unsafe { logits.row::<T>(index) };
            let token =
                set.run(SampleRow { row, selection: &selections[index], scratch: &mut scratch });
            // SAFETY: `tokens` holds one `u32` per row, and this thread alone has row `index`.
            unsafe { tokens.base().cast::<u32>().add(index).write(token) };
        }
    });
    Ok(())
}

/// The draw from one row, as a [`Kernel`] that is compiled for each instruction set.
struct SampleRow<'a, T> {
    row: Row<'a, T>,
    selection: &'a Selection,
    scratch: &'a mut Scratch,
}

impl<T: Float> Kernel for SampleRow<'_, T> {
    type Output = u32;

    fn run<S: Simd>(self, simd: S) -> u32 {
        let Self { row, selection, scratch: Scratch { gathered, tile_maxima, draw: scratch } } =
            self;
        let token = if row.dense().is_some() {
            Logits::scan(simd, row, tile_maxima).and_then(|row| draw(&row, selection, scratch))
        } else {
            Logits::scan(simd, gather(simd, row, gathered), tile_maxima)
                .and_then(|row| draw(&row, selection, scratch))
        };
        token.unwrap_or(NO_TOKEN)
    }
}

/// Converts `row` to f32 in `copy`, and returns that copy as a row with a stride of 1.
pub(crate) fn gather<'a, S: Simd, T: Float>(
    simd: S,
    row: Row<'_, T>,
    copy: &'a mut Vec<f32>,
) -> Row<'a, f32> {
    copy.resize(row.len(), 0.0);
    simd.vectorize(
        #[inline(always)]
        || RowMut::new(copy).convert_from(simd, row),
    );
    Row::new(copy)
}

/// Draws a token from a scanned row. If any logit is `+inf`, the first such token wins.
pub(crate) fn draw<S: Simd, T: Float>(
    logits: &Logits<'_, S, T>,
    selection: &Selection,
    scratch: &mut DrawScratch,
) -> Option<u32> {
    let method = if logits.max == f32::INFINITY { Method::Greedy } else { selection.method() };
    let scaler = LogitScaler::new(selection, logits.max);
    let masses = &mut scratch.tile_masses;
    match method {
        Method::Greedy => logits.argmax(),
        Method::ByIndex => {
            let min_level = selection.min_level.unwrap_or(LOWEST_LEVEL);
            let mut goal = selection.uniform.of(logits.weigh_tiles(scaler, min_level, masses));
            let tile = masses.iter().position(|&mass| reaches(mass, &mut goal))?;
            let within_tile = logits.find_in_tile(tile, scaler, min_level, goal)?;
            Some((tile * TILE_LOGITS + within_tile) as u32)
        }
        Method::ByRank(rule) => {
            let mut mass_from = |level| logits.weigh_tiles(scaler, level, masses);
            let mut ranking = Ranking::new(logits, scaler, &mut scratch.ranking);
            let top_k_mass = match selection.top_k {
                Some(count) => ranking.find(Goal::Count(count))?.mass,
                None => ranking.mass_if_flat().unwrap_or_else(|| mass_from(LOWEST_LEVEL)),
            };
            let top_p_mass = match (selection.top_p, rule) {
                (None, _) => top_k_mass,
                (Some(p), Rule::Nucleus) => ranking.find(Goal::Mass(p.of(top_k_mass)))?.mass,
                (Some(p), Rule::Clipped) if selection.top_k.is_none() => p.of(top_k_mass),
                (Some(p), Rule::Clipped) => p.of(mass_from(LOWEST_LEVEL)).min(top_k_mass),
            };
            // Each filter keeps a prefix of the ranking, so together they keep the shortest.
            let kept =
                selection.min_level.map_or(top_p_mass, |level| mass_from(level).min(top_p_mass));
            Some(ranking.find(Goal::Mass(selection.uniform.of(kept)))?.token)
        }
    }
}

/// Returns whether `mass` covers what is left of `goal`. If not, it subtracts `mass` from `goal`.
#[inline(always)]
pub(crate) fn reaches(mass: u64, goal: &mut u64) -> bool {
    let reached = mass >= *goal;
    if !reached {
        *goal -= mass;
    }
    reached
}
