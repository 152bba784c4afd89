//! Plans the launches of `kernels/random_sample.h`. There are at most three, whatever the batch:
//!
//! 1. `maxima`: a warp per tile finds the tile's maximum.
//! 2. `masses`: a warp per tile sums the tile's weights. It is left out if no row needs the sums.
//! 3. `draw`: a block per row draws the token from those summaries, and rereads only a few tiles.
//!
//! ```text
//! upload table  [ a RowSelection for each row ]
//! scratch       [ a TileSummary for each tile of row 0 | of row 1 | ... ]
//! ```

use candle_core::Result;

use super::selection::{LOWEST_LEVEL, Method};
use super::{Rule, Selection};
use crate::backend::gpu::Buffer::{self, Scratch, Table};
use crate::backend::gpu::interface::{
    self, MAX_THREADS, RandomSampleBuffers, RandomSampleParams, RowSelection, TILE_LOGITS,
    TileSummary, WARP,
};
use crate::backend::gpu::{Format, Grid, Plan, View, kernel};
use crate::layout::Rows;
use crate::simd::math::{BIASED_ROUNDER, EXP2_COEFFICIENTS};

const TILES_PER_BLOCK: usize = 8;

// A GPU draws the CPU's token from the same seed only if both compute with the same constants.
const _: () = {
    let [c5, c4, c3, c2, c1] = EXP2_COEFFICIENTS;
    assert!(c5 == interface::EXP2_C5 && c4 == interface::EXP2_C4 && c3 == interface::EXP2_C3);
    assert!(c2 == interface::EXP2_C2 && c1 == interface::EXP2_C1);
    assert!(BIASED_ROUNDER == interface::BIASED_ROUNDER && LOWEST_LEVEL == interface::LOWEST_LEVEL);
};

/// Converts a selection to the struct that the kernels read. A `top_k` or `top_p` of 0 is off
/// there.
fn row_selection(selection: &Selection, nan_token: u32) -> RowSelection {
    let &Selection { prescale, scale, top_k, top_p, min_level, .. } = selection;
    let (method, needs_masses) = match selection.method() {
        Method::Greedy => (interface::METHOD_GREEDY, false),
        Method::ByIndex => (interface::METHOD_BY_INDEX, true),
        Method::ByRank(Rule::Clipped) => {
            (interface::METHOD_CLIPPED, top_k.is_none() || top_p.is_some())
        }
        Method::ByRank(Rule::Nucleus) => {
            (interface::METHOD_NUCLEUS, top_k.is_none() || min_level.is_some())
        }
    };
    RowSelection {
        uniform: selection.uniform.units(),
        top_p: top_p.map_or(0, |top_p| top_p.units()),
        prescale,
        scale,
        min_level: min_level.unwrap_or(LOWEST_LEVEL),
        top_k: top_k.unwrap_or(0),
        method,
        needs_masses: needs_masses.into(),
        nan_token,
        ..RowSelection::default()
    }
}

/// Plans a draw from the first `vocabulary` logits of each row. A row with a NaN gets `nan_token`.
pub(crate) fn plan(
    plan: &mut Plan,
    tokens: Buffer,
    logits: View<'_>,
    vocabulary: usize,
    selections: &[Selection],
    nan_token: u32,
) -> Result<()> {
    let params = row_params(logits, vocabulary);
    let draws = Draws::new(plan, tokens, selections, nan_token, params);
    let format = logits.format()?;
    let buffers = draws.buffers(logits.buffer);
    plan.launch(kernel!("random_sample_maxima_" {format}), by_tile(params), params, buffers)?;
    draws.finish(plan, logits.buffer, format, params)
}

/// Tells the kernels where to find the first `vocabulary` elements of each row of `logits`.
pub(crate) fn row_params(logits: View<'_>, vocabulary: usize) -> RandomSampleParams {
    let rows = Rows::new(logits.layout);
    RandomSampleParams {
        rows: rows.count as u64,
        vocabulary: vocabulary as u64,
        tiles: vocabulary.div_ceil(TILE_LOGITS) as u64,
        start: rows.offset(0) as u64,
        row_stride: logits.layout.stride()[0] as u64,
        stride: rows.stride as u64,
    }
}

/// The grid that gives each tile a warp.
pub(crate) fn by_tile(params: RandomSampleParams) -> Grid {
    Grid::covering((params.rows * params.tiles) as usize * WARP, TILES_PER_BLOCK * WARP)
}

/// The launches that follow the search for the tiles' maxima. They are planned apart from it,
/// because `next_tokens` finds the maxima with a kernel of its own.
pub(crate) struct Draws {
    /// The output, which starts with the tokens.
    tokens: Buffer,
    /// Whether any row needs the masses of its tiles.
    needs_masses: bool,
}

impl Draws {
    /// Uploads the selections and reserves scratch for the tiles' summaries. `plan` must be empty,
    /// because the kernels expect these at the start of the upload table and of the scratch.
    pub(crate) fn new(
        plan: &mut Plan,
        tokens: Buffer,
        selections: &[Selection],
        nan_token: u32,
        params: RandomSampleParams,
    ) -> Self {
        let selections: Vec<_> =
            selections.iter().map(|selection| row_selection(selection, nan_token)).collect();
        let needs_masses = selections.iter().any(|selection| selection.needs_masses != 0);
        plan.upload(selections);
        plan.reserve_scratch((params.rows * params.tiles) as usize * size_of::<TileSummary>());
        Self { tokens, needs_masses }
    }

    fn buffers(&self, logits: Buffer) -> RandomSampleBuffers {
        RandomSampleBuffers { logits, selections: Table, tiles: Scratch, tokens: self.tokens }
    }

    /// Adds the launch for the masses, if any row needs them, and the one that draws the tokens.
    pub(crate) fn finish(
        self,
        plan: &mut Plan,
        logits: Buffer,
        format: Format,
        params: RandomSampleParams,
    ) -> Result<()> {
        let buffers = self.buffers(logits);
        if self.needs_masses {
            plan.launch(
                kernel!("random_sample_masses_" {format}),
                by_tile(params),
                params,
                buffers,
            )?;
        }
        let by_row = Grid { blocks: params.rows as usize, threads: MAX_THREADS };
        plan.launch(kernel!("random_sample_draw_" {format}), by_row, params, buffers)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Layout};

    use super::*;
    use crate::backend::gpu::testing::{assert_launches, view};
    use crate::ops::random_sample::{Fraction, NO_TOKEN};

    #[test]
    fn masses_are_found_only_for_a_row_that_needs_them() {
        let layout = Layout::contiguous((1, 1000));
        let logits = view(Buffer::Input(0), DType::F16, &layout);
        let [maxima, masses, draw] =
            ["random_sample_maxima_F16", "random_sample_masses_F16", "random_sample_draw_F16"];
        for (temperature, names) in [(0.0, &[maxima, draw][..]), (1.0, &[maxima, masses, draw])] {
            let selections = [Selection::new(Rule::Nucleus, temperature, Fraction::new(0.5))];
            assert_launches(names, false, |made| {
                plan(made, Buffer::NewOutput(0), logits, 1000, &selections, NO_TOKEN)
            });
        }
    }
}
