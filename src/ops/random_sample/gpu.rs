//! The launches of `kernels/random_sample.h`: at most three, whatever the batch.

use candle_core::Result;

use super::selection::{LOWEST_LEVEL, Method};
use super::{Rule, Selection};
use crate::backend::gpu::Buffer::{Input, Output, Scratch, Table};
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

pub(super) fn plan(logits: View<'_>, selections: &[Selection]) -> Result<Plan> {
    let rows = Rows::new(logits.layout);
    let tiles = rows.len.div_ceil(TILE);
    let params = RandomSampleParams {
        rows: rows.count as u64,
        vocabulary: rows.len as u64,
        tiles: tiles as u64,
        start: rows.offset(0) as u64,
        row_stride: logits.layout.stride()[0] as u64,
        stride: rows.stride as u64,
    };
    let selections: Vec<_> = selections.iter().map(row_selection).collect();
    let needs_masses = selections.iter().any(|selection| selection.needs_masses != 0);

    let mut plan = Plan::default();
    plan.upload(selections);
    plan.scratch_bytes = rows.count * tiles * size_of::<TileSummary>();
    let by_tile = ((rows.count * tiles).div_ceil(TILES_PER_BLOCK), TILES_PER_BLOCK * WARP);
    let stages = [("maxima", by_tile), ("masses", by_tile), ("draw", (rows.count, MAX_THREADS))];
    for (stage, grid) in stages.into_iter().filter(|stage| needs_masses || stage.0 != "masses") {
        let variant = format_args!("{stage}_{:?}", logits.dtype);
        plan.launch(variant, grid, params, [Input(0), Table, Scratch, Output(0)])?;
    }
    Ok(plan)
}
