//! One thread per row. A first pass finds the maximum of each tile, which tells the later passes
//! what they can skip.

pub(crate) mod passes;
mod ranking;
pub(crate) mod weights;
pub(crate) mod window;

use candle_core::{Result, WithDType};

use self::passes::{Logits, TILE_LOGITS};
use self::ranking::Ranking;
use self::weights::Weigher;
use self::window::Goal;
use super::selection::{LOWEST_LEVEL, Method};
use super::{NO_TOKEN, Rule, Selection};
use crate::backend::cpu::{Input, Kept, NewOutput, split, with_float};
use crate::layout::Rows;
use crate::simd::dispatch::{InstructionSet, Kernel};
use crate::simd::row::{Row, RowMut};
use crate::simd::{Float, Simd};

/// In the units of [`split`].
pub(crate) const WORK_PER_LOGIT: usize = 4;

/// Buffers that a thread keeps between calls, so that sampling allocates nothing once it is warm.
#[derive(Default)]
struct Scratch {
    /// A row whose stride is not 1.
    gathered: Vec<f32>,
    tile_maxima: Vec<f32>,
    draw: DrawScratch,
}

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
    split(rows.count, rows.count * rows.len * WORK_PER_LOGIT, |range| {
        let mut scratch = Kept::<Scratch>::take();
        for index in range {
            // SAFETY: the only output is a new tensor.
            let row = unsafe { logits.row::<T>(index) };
            let token =
                set.run(SampleRow { row, selection: &selections[index], scratch: &mut scratch });
            // SAFETY: `tokens` holds one `u32` per row, and this thread alone has row `index`.
            unsafe { tokens.base().cast::<u32>().add(index).write(token) };
        }
    });
    Ok(())
}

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

/// A copy of `row` in f32, with a stride of 1.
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

pub(crate) fn draw<S: Simd, T: Float>(
    logits: &Logits<'_, S, T>,
    selection: &Selection,
    scratch: &mut DrawScratch,
) -> Option<u32> {
    let method = if logits.max == f32::INFINITY { Method::Greedy } else { selection.method() };
    let weigher = Weigher::new(selection, logits.max);
    let masses = &mut scratch.tile_masses;
    match method {
        Method::Greedy => logits.first_maximum(),
        Method::ByIndex => {
            let min_level = selection.min_level.unwrap_or(LOWEST_LEVEL);
            let mut goal = selection.uniform.of(logits.weigh_tiles(weigher, min_level, masses));
            let tile = masses.iter().position(|&mass| reaches(mass, &mut goal))?;
            Some((tile * TILE_LOGITS + logits.find_in_tile(tile, weigher, min_level, goal)?) as u32)
        }
        Method::ByRank(rule) => {
            let mut mass_from = |level| logits.weigh_tiles(weigher, level, masses);
            let mut ranking = Ranking::new(logits, weigher, &mut scratch.ranking);
            let top_k = match selection.top_k {
                Some(count) => ranking.find(Goal::Count(count))?.mass,
                None => ranking.mass_if_flat().unwrap_or_else(|| mass_from(LOWEST_LEVEL)),
            };
            let top_p = match (selection.top_p, rule) {
                (None, _) => top_k,
                (Some(p), Rule::Nucleus) => ranking.find(Goal::Mass(p.of(top_k)))?.mass,
                (Some(p), Rule::Clipped) if selection.top_k.is_none() => p.of(top_k),
                (Some(p), Rule::Clipped) => p.of(mass_from(LOWEST_LEVEL)).min(top_k),
            };
            // Each filter keeps a prefix of the ranking, so together they keep the shortest.
            let kept = selection.min_level.map_or(top_p, |level| mass_from(level).min(top_p));
            Some(ranking.find(Goal::Mass(selection.uniform.of(kept)))?.token)
        }
    }
}

/// Whether `mass` covers what is left of `goal`. If not, it is taken off.
#[inline(always)]
pub(crate) fn reaches(mass: u64, goal: &mut u64) -> bool {
    let reached = mass >= *goal;
    if !reached {
        *goal -= mass;
    }
    reached
}
