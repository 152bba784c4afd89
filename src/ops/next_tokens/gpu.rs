//! Plans the launches of `next_tokens`. There are at most five, whatever the batch and its trees,
//! and each works on the rows of all nodes at once:
//!
//! 1. `process`: a warp per tile applies the edits and the mask, and finds the tile's maximum.
//! 2. `random_sample`'s `masses`, if any row needs them.
//! 3. `random_sample`'s `draw`, from the processed rows.
//! 4. `reject`, if drafts have probabilities: a block per row does rejection sampling.
//! 5. `report`, if log-probabilities are wanted: a warp per row writes the row's report.
//!
//! ```text
//! upload table  [ RowSelections | each request's edits, changes, masks, trials | NodeSettings ]
//! scratch       [ TileSummaries | RawTiles | processed rows in f32, padded to whole tiles ]
//! ```
//!
//! A call that needs nothing but draws from the unchanged logits takes `random_sample`'s own plan.

use candle_core::Result;

use super::report::REPORT_HEADER;
use super::{
    BAD_PROBABILITIES, EditChange, NAN_IN_ROW, NextTokens, Node, Penalties, Request, TokenEdit,
    Trial,
};
use crate::backend::gpu::Buffer::{self, Scratch, Table};
use crate::backend::gpu::interface::{
    self, MAX_THREADS, NextTokensBuffers, NextTokensParams, NodeSettings, RandomSampleParams,
    RawTile, Shared, TILE_LOGITS, TableRange, WARP,
};
use crate::backend::gpu::{Format, Grid, Plan, View, kernel};
use crate::layout::Rows;
use crate::ops::random_sample::Selection;
use crate::ops::random_sample::gpu::{self as random_sample, Draws, by_tile, row_params};

// The host reads a GPU's results as it reads the CPU's, so the kernels must use the same values.
const _: () = {
    assert!(BAD_PROBABILITIES == interface::BAD_PROBABILITIES);
    assert!(NAN_IN_ROW == interface::NAN_IN_ROW);
    assert!(REPORT_HEADER == interface::REPORT_HEADER);
};

fn buffers(input: Buffer, result: Buffer) -> NextTokensBuffers {
    NextTokensBuffers { input, table: Table, scratch: Scratch, result }
}

/// Plans a call. `probabilities` holds the distributions of the drafts, if any node has trials.
pub(super) fn plan(
    plan: &mut Plan,
    call: &NextTokens<'_>,
    result: Buffer,
    logits: View<'_>,
    probabilities: Option<View<'_>>,
) -> Result<()> {
    let nodes = call.requests.iter().flat_map(|request| &request.nodes);
    let selections: Vec<_> = nodes.map(Node::draw_selection).collect();
    let vocabulary = call.requests[0].vocabulary;
    let has_reports = call.result_len > selections.len();
    let only_draws = |request: &Request<'_>| {
        request.vocabulary == vocabulary
            && !request.nodes.iter().any(|node| request.processes(node))
    };
    if !has_reports && probabilities.is_none() && call.requests.iter().all(only_draws) {
        return random_sample::plan(plan, result, logits, vocabulary, &selections, NAN_IN_ROW);
    }

    let params = process_and_draw(plan, call, &selections, result, logits)?;
    let rows = selections.len();
    if let Some(probabilities) = probabilities {
        let input = row_params(probabilities, Rows::new(logits.layout).len);
        let kernel = kernel!("next_tokens_reject_" {probabilities.format()?});
        let grid = Grid { blocks: rows, threads: MAX_THREADS };
        let params = NextTokensParams { input, ..params };
        plan.launch(kernel, grid, params, buffers(probabilities.buffer, result))?;
    }
    if has_reports {
        let kernel = kernel!("next_tokens_report_" {logits.format()?});
        plan.launch(
            kernel,
            Grid { blocks: rows, threads: WARP },
            params,
            buffers(logits.buffer, result),
        )?;
    }
    Ok(())
}

/// Plans the launches that write the probabilities of a call's only node. `token` receives the last
/// token that the node's filters keep.
pub(super) fn plan_distribution(
    plan: &mut Plan,
    call: &NextTokens<'_>,
    probabilities: Buffer,
    token: Buffer,
    logits: View<'_>,
) -> Result<()> {
    let selection = call.requests[0].nodes[0].selection;
    let params = process_and_draw(plan, call, &[selection], token, logits)?;
    let grid = Grid { blocks: 1, threads: MAX_THREADS };
    plan.launch(kernel!("next_tokens_distribution"), grid, params, buffers(token, probabilities))
}

/// Plans the launches that leave the processed rows in the scratch, and a token for each row at the
/// start of `result`. Returns the parameters with which later launches find those rows.
fn process_and_draw(
    plan: &mut Plan,
    call: &NextTokens<'_>,
    selections: &[Selection],
    result: Buffer,
    logits: View<'_>,
) -> Result<NextTokensParams> {
    let input = row_params(logits, Rows::new(logits.layout).len);
    let tiles = (input.rows * input.tiles) as usize;
    let draws = Draws::new(plan, result, selections, NAN_IN_ROW, input);
    let params = NextTokensParams {
        input,
        nodes: upload_nodes(call, plan),
        raw_tiles: plan.reserve_scratch(tiles * size_of::<RawTile>()),
        processed: plan.reserve_scratch(tiles * TILE_LOGITS * size_of::<f32>()),
    };
    let kernel = kernel!("next_tokens_process_" {logits.format()?});
    plan.launch(kernel, by_tile(input), params, buffers(logits.buffer, result))?;

    let start = params.processed / size_of::<f32>() as u64;
    let processed = RandomSampleParams {
        start,
        row_stride: input.tiles * TILE_LOGITS as u64,
        stride: 1,
        ..input
    };
    draws.finish(plan, Scratch, Format::F32, processed)?;
    Ok(params)
}

/// Converts `items` to the kernels' structs, and appends them to the upload table.
fn upload<T: Copy, S: Shared>(plan: &mut Plan, items: &[T], convert: fn(T) -> S) -> TableRange {
    TableRange { start: plan.upload(items.iter().copied().map(convert)), count: items.len() as u64 }
}

fn edit_for_kernels(
    TokenEdit { token, bias, count, prompt_count }: TokenEdit,
) -> interface::TokenEdit {
    interface::TokenEdit { token, bias, count, prompt_count }
}

fn change_for_kernels(EditChange { edit, visit }: EditChange) -> interface::EditChange {
    interface::EditChange { edit: edit_for_kernels(edit), visit }
}

fn trial_for_kernels(Trial { row, token, uniform }: Trial) -> interface::Trial {
    interface::Trial { row, token, uniform }
}

fn upload_mask(plan: &mut Plan, mask: &[u32]) -> TableRange {
    TableRange { start: plan.upload_pairs(mask), count: mask.len() as u64 }
}

/// Uploads each node's settings and the lists that they point to. Returns the word of the upload
/// table at which the settings start.
fn upload_nodes(call: &NextTokens<'_>, plan: &mut Plan) -> u64 {
    let mut settings = Vec::new();
    for (request, start) in call.requests.iter().zip(&call.starts) {
        let edits = upload(plan, request.edits, edit_for_kernels);
        let changes = upload(plan, &request.changes, change_for_kernels);
        let Penalties { repetition, frequency, presence } = request.penalties;
        for (index, node) in request.nodes.iter().enumerate() {
            let rejection = node.rejection.as_ref();
            let trials = rejection.map_or(&[][..], |rejection| &rejection.trials);
            let report = start.report + index * request.report_len();
            settings.push(NodeSettings {
                penalties: interface::Penalties { repetition, frequency, presence, unused: 0 },
                edits,
                changes,
                visit: node.visit as u64,
                mask: upload_mask(plan, node.mask.unwrap_or_default()),
                trials: upload(plan, trials, trial_for_kernels),
                residual_uniform: rejection.map_or(0, |r| r.residual_uniform.units()),
                report: request.logprobs.map_or(0, |_| report as u64),
                alternatives: request.logprobs.unwrap_or(0) as u32,
                vocabulary: request.vocabulary as u32,
            });
        }
    }
    plan.upload(settings)
}
