//! The launches of `kernels/random_sample.h`: at most three, whatever the batch.

use candle_core::{DType, Result};

use super::selection::{LOWEST_LEVEL, Method};
use super::{Rule, Selection};
use crate::backend::gpu::Buffer::{self, Input, Output, Scratch, Table};
use crate::backend::gpu::interface::{
    self, MAX_THREADS, RandomSampleParams, RowSelection, TILE, TileSummary, WARP,
};
use crate::backend::gpu::{Plan, View};
use crate::layout::Rows;
use crate::simd::math::{BIASED_ROUNDER, EXP2_COEFFICIENTS};

const TILES_PER_BLOCK: usize = 8;

// The same seed gives the CPU's token only while these agree.
const _: () = {
    let [c5, c4, c3, c2, c1] = EXP2_COEFFICIENTS;
    assert!(c5 == interface::EXP2_C5 && c4 == interface::EXP2_C4 && c3 == interface::EXP2_C3);
    assert!(c2 == interface::EXP2_C2 && c1 == interface::EXP2_C1);
    assert!(BIASED_ROUNDER == interface::BIASED_ROUNDER && LOWEST_LEVEL == interface::LOWEST_LEVEL);
};

fn row_selection(selection: &Selection) -> RowSelection {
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
        ..RowSelection::default()
    }
}

/// Draws from the first `vocabulary` logits of each row.
pub(crate) fn plan(logits: View<'_>, vocabulary: usize, selections: &[Selection]) -> Result<Plan> {
    let params = row_params(logits, vocabulary);
    let mut draws = Draws::new(selections, params);
    let variant = format_args!("maxima_{:?}", logits.dtype);
    draws.plan.launch(variant, by_tile(params), params, [Input(0), Table, Scratch, Output(0)])?;
    draws.finish(Input(0), logits.dtype, params)
}

pub(crate) fn row_params(logits: View<'_>, vocabulary: usize) -> RandomSampleParams {
    let rows = Rows::new(logits.layout);
    RandomSampleParams {
        rows: rows.count as u64,
        vocabulary: vocabulary as u64,
        tiles: vocabulary.div_ceil(TILE) as u64,
        start: rows.offset(0) as u64,
        row_stride: logits.layout.stride()[0] as u64,
        stride: rows.stride as u64,
    }
}

/// The blocks and threads that give each tile a warp.
pub(crate) fn by_tile(params: RandomSampleParams) -> (usize, usize) {
    (((params.rows * params.tiles) as usize).div_ceil(TILES_PER_BLOCK), TILES_PER_BLOCK * WARP)
}

/// A plan whose table starts with the selections, and whose scratch with the tiles' summaries.
pub(crate) struct Draws {
    pub(crate) plan: Plan,
    needs_masses: bool,
}

impl Draws {
    pub(crate) fn new(selections: &[Selection], params: RandomSampleParams) -> Self {
        let selections: Vec<_> = selections.iter().map(row_selection).collect();
        let needs_masses = selections.iter().any(|selection| selection.needs_masses != 0);
        let mut plan = Plan::default();
        plan.upload(selections);
        plan.scratch_bytes = (params.rows * params.tiles) as usize * size_of::<TileSummary>();
        Self { plan, needs_masses }
    }

    /// Adds the launches that follow the one which finds the maxima. The output starts with the tokens.
    pub(crate) fn finish(
        self,
        logits: Buffer,
        dtype: DType,
        params: RandomSampleParams,
    ) -> Result<Plan> {
        let (mut plan, buffers) = (self.plan, [logits, Table, Scratch, Output(0)]);
        if self.needs_masses {
            plan.launch(format_args!("masses_{dtype:?}"), by_tile(params), params, buffers)?;
        }
        let by_row = (params.rows as usize, MAX_THREADS);
        plan.launch(format_args!("draw_{dtype:?}"), by_row, params, buffers)?;
        Ok(plan)
    }
}
