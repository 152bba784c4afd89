//! The launch of `kernels/attention.h`, and a second one to merge if any sequence is split.

use candle_core::{Error, Result};

use super::Attention;
use crate::backend::gpu::Buffer::{Input, Output, Scratch};
use crate::backend::gpu::interface::{AttentionParams, ROWS_PER_WARP, WARP, WIDEST_ROWS_PER_WARP};
use crate::backend::gpu::{Plan, View, format, strides_in_units};
use crate::layout::Heads;

const MERGE_THREADS: usize = 64;

pub(super) fn plan(attention: &Attention<'_>, q: View<'_>, layer: View<'_>) -> Result<Plan> {
    let Attention { packing, scoring } = attention;
    let uploaded = packing.uploaded.as_ref();
    let step = uploaded.ok_or_else(|| Error::msg("attention: the step was not uploaded"))?.offsets;
    let ([keys, values], queries) = (Heads::halves(layer.layout), Heads::new(q.layout));
    let ([_, kv_heads, page_size, head_dim], heads) = (keys.dims, queries.dims[1]);
    let (group, width) = (heads / kv_heads, head_dim.next_power_of_two().max(64));
    let rows = if width == 512 { WIDEST_ROWS_PER_WARP } else { ROWS_PER_WARP };
    let (query_factor, cap_factor) = scoring.factors(head_dim);
    let params = AttentionParams {
        step,
        queries: strides_in_units(&queries, q.dtype, q.dtype.size_in_bytes()),
        keys: strides_in_units(&keys, layer.dtype, layer.dtype.size_in_bytes()),
        to_values: (values.start - keys.start) as u64,
        format: format(q.dtype),
        page_size: page_size as u32,
        head_dim: head_dim as u32,
        kv_heads: kv_heads as u32,
        group: group as u32,
        tokens_per_block: (rows / group).max(1) as u32,
        blocks_per_group: group.div_ceil(rows) as u32,
        window: scoring.window().try_into().unwrap_or(u32::MAX),
        query_factor,
        cap_factor: cap_factor.unwrap_or(0.0),
        unused: 0,
    };

    let mut plan = Plan::default();
    // A partial result is a row of sums, their weight, and the highest score.
    plan.scratch_bytes = step.split_items as usize * heads * (head_dim + 2) * size_of::<f32>();
    let partials = if step.split_items > 0 { Scratch } else { Output(0) };
    let buffers = [Output(0), Input(0), Input(1), Input(2), partials];
    let blocks = step.items as usize * kv_heads * group.div_ceil(rows);
    plan.launch(format_args!("{:?}_{width}", layer.dtype), (blocks, WARP), params, buffers)?;
    if step.split_items > 0 {
        let blocks = (step.split_tokens as usize * heads * head_dim).div_ceil(MERGE_THREADS);
        plan.launch("merge", (blocks, MERGE_THREADS), params, buffers)?;
    }
    Ok(plan)
}
