//! The CPU kernel of `next_tokens`. Threads divide the requests, and one thread does all of a
//! request.
//!
//! The thread finds the root's token, moves to the draft that guessed that token, and repeats until
//! no draft did. It never reads the rows of the other drafts.

mod logprobs;
mod processing;
mod rejection;

use candle_core::{Result, WithDType};

use self::logprobs::RawTiles;
use self::processing::Processed;
use super::{NAN_IN_ROW, NextTokens, Node, Request};
use crate::backend::cpu::{Input, Kept, NewOutput, parallel_for, with_float};
use crate::layout::Rows;
use crate::ops::random_sample::NO_TOKEN;
use crate::ops::random_sample::cpu::passes::Logits;
use crate::ops::random_sample::cpu::{DrawScratch, WORK_PER_LOGIT, draw, gather};
use crate::simd::dispatch::{InstructionSet, Kernel};
use crate::simd::row::Row;
use crate::simd::{Float, Simd};

/// Buffers that a thread keeps between calls.
#[derive(Default)]
struct Scratch {
    /// The contiguous copy of a row whose stride is not 1.
    gathered: Vec<f32>,
    row: RowScratch,
}

/// The buffers of `Task::decide`.
#[derive(Default)]
struct RowScratch {
    raw: RawTiles,
    processed: Processed,
    choice: ChoiceScratch,
}

/// The buffers of `Task::choose`.
#[derive(Default)]
struct ChoiceScratch {
    draw: DrawScratch,
    rejection: rejection::Scratch,
}

pub(super) fn run(
    call: &NextTokens<'_>,
    result: &NewOutput<'_>,
    logits: &Input<'_>,
    probabilities: Option<&Input<'_>>,
) -> Result<()> {
    probabilities.map_or(Ok(()), |input| with_float!(input.dtype(), T => input.expect::<T>()))?;
    with_float!(logits.dtype(), T => walk_trees::<T>(call, result, logits, probabilities))
}

fn walk_trees<T: Float + WithDType>(
    call: &NextTokens<'_>,
    result: &NewOutput<'_>,
    logits: &Input<'_>,
    probabilities: Option<&Input<'_>>,
) -> Result<()> {
    result.expect::<u32>()?;
    assert_eq!(result.layout().contiguous_offsets(), Some((0, call.result_len)));
    // SAFETY: the checks above show that the result holds `result_len` contiguous `u32`s, and no
    // other thread has started.
    unsafe { result.base().cast::<u32>().write_bytes(0, call.result_len) };
    let set = InstructionSet::active();
    let requests = call.requests.len();
    parallel_for(requests, requests * Rows::new(logits.layout()).len * WORK_PER_LOGIT, |range| {
        let mut scratch = Kept::<Scratch>::take();
        for index in range {
            let request = &call.requests[index];
            let start = call.starts[index];
            let nodes = request.nodes.len();
            let report_len = request.report_len();
            // SAFETY: both ranges lie in the result, which was zeroed above. `starts` keeps them
            // apart from each other and from those of other requests, and this thread alone has
            // this request.
            let [tokens, reports] =
                [(start.row, nodes), (start.report, nodes * report_len)].map(|(at, len)| unsafe {
                    std::slice::from_raw_parts_mut(result.base().cast::<u32>().add(at), len)
                });
            let mut next = Some(0);
            while let Some(at) = next {
                // SAFETY: the only output is a new tensor, so it cannot overlap the logits.
                let row = unsafe { logits.row::<T>(start.row + at) }.part(0, request.vocabulary);
                let node = &request.nodes[at];
                let report = &mut reports[at * report_len..][..report_len];
                let task = Task { request, node, probabilities, report, distribution: None };
                tokens[at] = set.run(DecideRow { row, task, scratch: &mut scratch });
                next = node.child(tokens[at]);
            }
        }
    });
    Ok(())
}

/// Fills `result` with the probabilities of the request's only node, and returns the token that the
/// node draws, or a failure code.
pub(super) fn distribution(
    request: &Request<'_>,
    result: &NewOutput<'_>,
    logits: &Input<'_>,
) -> Result<u32> {
    let width = Rows::new(logits.layout()).len;
    result.expect::<f32>()?;
    assert_eq!(result.layout().contiguous_offsets(), Some((0, width)));
    // SAFETY: the result is new, so nothing else refers to it. The checks above show that it holds
    // `width` contiguous f32 values, which are zeroed before they are borrowed.
    let distribution = unsafe {
        let values = result.base().cast::<f32>();
        values.write_bytes(0, width);
        Some(std::slice::from_raw_parts_mut(values, width))
    };
    let node = &request.nodes[0];
    let task = Task { request, node, probabilities: None, report: &mut [], distribution };
    let mut scratch = Kept::<Scratch>::take();
    with_float!(logits.dtype(), T => {
        // SAFETY: the only output is a new tensor, so it cannot overlap the logits.
        let row = unsafe { logits.row::<T>(0) }.part(0, request.vocabulary);
        Ok(InstructionSet::active().run(DecideRow { row, task, scratch: &mut scratch }))
    })
}

/// The settings and outputs for one node's row of logits.
struct Task<'a> {
    request: &'a Request<'a>,
    node: &'a Node<'a>,
    probabilities: Option<&'a Input<'a>>,
    /// The node's report in the result. It is empty unless the request wants log-probabilities.
    report: &'a mut [u32],
    /// The output for the probabilities of the draw, if those are wanted. It starts as zeros.
    distribution: Option<&'a mut [f32]>,
}

/// A task and its row, as a [`Kernel`] that returns the node's token or a failure code.
struct DecideRow<'a, T> {
    row: Row<'a, T>,
    task: Task<'a>,
    scratch: &'a mut Scratch,
}

impl<T: Float> Kernel for DecideRow<'_, T> {
    type Output = u32;

    fn run<S: Simd>(self, simd: S) -> u32 {
        let Self { row, task, scratch } = self;
        let token = match row.dense() {
            Some(row) => task.decide(simd, row, &mut scratch.row),
            None => task.decide(simd, gather(simd, row, &mut scratch.gathered), &mut scratch.row),
        };
        let holds_nan = || (0..row.len()).any(|token| row.get(token).is_nan());
        token.unwrap_or_else(|| if holds_nan() { NAN_IN_ROW } else { NO_TOKEN })
    }
}

impl Task<'_> {
    /// Processes the row if the node needs that, chooses the token, and writes the report if one is
    /// wanted. Returns `None` if the row holds a NaN or nothing that can be drawn.
    fn decide<S: Simd, T: Float>(
        mut self,
        simd: S,
        row: Row<'_, T>,
        RowScratch { raw, processed, choice }: &mut RowScratch,
    ) -> Option<u32> {
        let processes = self.request.processes(self.node);
        let wants_report = !self.report.is_empty();
        if !processes && !wants_report {
            return self.choose(&Logits::scan(simd, row, &mut raw.maxima)?, choice);
        }
        processing::first_pass(simd, row, self.request, self.node, raw, processed)?;
        let token = match processes {
            true => self.choose(&processed.logits(simd, row.len())?, choice),
            false => self.choose(&Logits::scanned(simd, row, &raw.maxima)?, choice),
        }?;
        // Rejection sampling can give `BAD_PROBABILITIES`, which lies past the end of any row.
        if wants_report && (token as usize) < row.len() {
            raw.report(simd, row, token, self.report);
        }
        Some(token)
    }

    /// Draws a token from the processed logits, and writes their distribution if that is wanted. If
    /// the node has trials and no logit is `+inf`, rejection sampling then replaces the token.
    fn choose<S: Simd, T: Float>(
        &mut self,
        logits: &Logits<'_, S, T>,
        scratch: &mut ChoiceScratch,
    ) -> Option<u32> {
        let selection = self.node.draw_selection();
        let drawn = draw(logits, &selection, &mut scratch.draw)?;
        if let Some(distribution) = &mut self.distribution {
            scratch.rejection.distribute(logits, &selection, drawn, distribution)?;
        }
        match (&self.node.rejection, self.probabilities) {
            (Some(trials), Some(probabilities)) if logits.max < f32::INFINITY => {
                scratch.rejection.sample(logits, &selection, drawn, trials, probabilities)
            }
            _ => Some(drawn),
        }
    }
}
