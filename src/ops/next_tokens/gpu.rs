//! The launches: at most five, whatever the batch and its trees. Every node is worked on at once.

use candle_core::{DType, Result};

use super::{NextTokens, Node, Request};
use crate::backend::gpu::Buffer::{Input, Output, Scratch, Table};
use crate::backend::gpu::interface::{
    MAX_THREADS, NextTokensParams, NodeSettings, RandomSampleParams, RawTile, Shared, TILE,
    TableRange, WARP,
};
use crate::backend::gpu::{Plan, View, in_words};
use crate::layout::Rows;
use crate::ops::random_sample::gpu::{self as engine, Draws, by_tile, row_params};

pub(super) fn plan(
    call: &NextTokens<'_>,
    logits: View<'_>,
    probabilities: Option<View<'_>>,
) -> Result<Plan> {
    let nodes = call.requests.iter().flat_map(|request| &request.nodes);
    let selections: Vec<_> = nodes.map(Node::engine_selection).collect();
    let vocabulary = call.requests[0].vocabulary;
    let reports = call.words > selections.len();
    let only_draws = |request: &Request<'_>| {
        request.vocabulary == vocabulary
            && !request.nodes.iter().any(|node| request.processes(node))
    };
    if !reports && probabilities.is_none() && call.requests.iter().all(only_draws) {
        return engine::plan(logits, vocabulary, &selections);
    }

    let width = Rows::new(logits.layout).len;
    let input = row_params(logits, width);
    let (rows, tiles) = (selections.len(), (input.rows * input.tiles) as usize);
    let mut draws = Draws::new(&selections, input);
    let params = NextTokensParams {
        input,
        nodes: upload_nodes(call, &mut draws.plan),
        raw_tiles: reserve(&mut draws.plan, tiles * size_of::<RawTile>()),
        processed: reserve(&mut draws.plan, tiles * TILE * size_of::<f32>()),
    };
    let buffers = |input| [Input(input), Table, Scratch, Output(0)];
    let variant = format_args!("process_{:?}", logits.dtype);
    draws.plan.launch(variant, by_tile(input), params, buffers(0))?;

    let start = params.processed / size_of::<f32>() as u64;
    let processed =
        RandomSampleParams { start, row_stride: input.tiles * TILE as u64, stride: 1, ..input };
    let mut plan = draws.finish(Scratch, DType::F32, processed)?;
    if let Some(probabilities) = probabilities {
        let params = NextTokensParams { input: row_params(probabilities, width), ..params };
        let variant = format_args!("reject_{:?}", probabilities.dtype);
        plan.launch(variant, (rows, MAX_THREADS), params, buffers(1))?;
    }
    if reports {
        plan.launch(format_args!("report_{:?}", logits.dtype), (rows, WARP), params, buffers(0))?;
    }
    Ok(plan)
}

/// Adds to the scratch, and returns the byte at which the new part starts.
fn reserve(plan: &mut Plan, bytes: usize) -> u64 {
    let start = plan.scratch_bytes.next_multiple_of(16);
    plan.scratch_bytes = start + bytes;
    start as u64
}

fn upload<T: Shared>(plan: &mut Plan, items: &[T]) -> TableRange {
    TableRange { start: plan.upload(items.iter().copied()), count: items.len() as u64 }
}

fn upload_mask(plan: &mut Plan, mask: &[u32]) -> TableRange {
    TableRange { start: plan.upload(in_words(mask)), count: mask.len() as u64 }
}

/// Returns the word at which the rows' settings start.
fn upload_nodes(call: &NextTokens<'_>, plan: &mut Plan) -> u64 {
    let mut settings = Vec::new();
    for (request, start) in call.requests.iter().zip(&call.starts) {
        let edits = upload(plan, request.edits);
        for (index, node) in request.nodes.iter().enumerate() {
            let rejection = node.rejection.as_ref();
            let report = start.report + index * request.report_words();
            settings.push(NodeSettings {
                penalties: request.penalties,
                edits,
                path_edits: upload(plan, &node.path_edits),
                mask: upload_mask(plan, node.mask.unwrap_or_default()),
                trials: upload(plan, rejection.map_or(&[], |rejection| &rejection.trials)),
                residual_uniform: rejection.map_or(0, |r| r.residual_uniform.units()),
                report: request.logprobs.map_or(0, |_| report as u64),
                alternatives: request.logprobs.unwrap_or(0) as u32,
                vocabulary: request.vocabulary as u32,
            });
        }
    }
    plan.upload(settings)
}
