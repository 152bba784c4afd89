//! One thread per request. It follows the accepted drafts, and never reads the other rows.

mod logprobs;
mod processing;
mod rejection;

use candle_core::{Result, WithDType};

use self::logprobs::RawTiles;
use self::processing::Processed;
use super::{NAN_IN_ROW, NextTokens, Node, Request};
use crate::backend::cpu::{Input, Kept, NewOutput, split, with_float};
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
    /// A row whose stride is not 1.
    gathered: Vec<f32>,
    row: RowScratch,
}

#[derive(Default)]
struct RowScratch {
    raw: RawTiles,
    processed: Processed,
    choice: ChoiceScratch,
}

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
    assert_eq!(result.layout().contiguous_offsets(), Some((0, call.words)));
    // SAFETY: the result holds this many words, and no other thread has started.
    unsafe { result.base().cast::<u32>().write_bytes(0, call.words) };
    let (set, requests) = (InstructionSet::active(), call.requests.len());
    split(requests, requests * Rows::new(logits.layout()).len * WORK_PER_LOGIT, |range| {
        let mut scratch = Kept::<Scratch>::take();
        for index in range {
            let (request, start) = (&call.requests[index], call.starts[index]);
            let (nodes, report_words) = (request.nodes.len(), request.report_words());
            // SAFETY: both ranges are initialised parts of the result. `starts` keeps them apart from
            // each other and from those of other requests, and this thread alone has this request.
            let [tokens, reports] = [(start.row, nodes), (start.report, nodes * report_words)].map(
                |(at, len)| unsafe {
                    std::slice::from_raw_parts_mut(result.base().cast::<u32>().add(at), len)
                },
            );
            let mut next = Some(0);
            while let Some(at) = next {
                // SAFETY: the only output is a new tensor.
                let row = unsafe { logits.row::<T>(start.row + at) }.part(0, request.vocabulary);
                let (node, report) = (&request.nodes[at], &mut reports[at * report_words..]);
                let report = &mut report[..report_words];
                let task = Task { request, node, probabilities, report, distribution: None };
                tokens[at] = set.run(DecideRow { row, task, scratch: &mut scratch });
                next = node.child(tokens[at]);
            }
        }
    });
    Ok(())
}

/// Fills `result` with the probabilities of the request's only node, and returns the token that the node draws.
pub(super) fn distribution(
    request: &Request<'_>,
    result: &NewOutput<'_>,
    logits: &Input<'_>,
) -> Result<u32> {
    let width = Rows::new(logits.layout()).len;
    result.expect::<f32>()?;
    assert_eq!(result.layout().contiguous_offsets(), Some((0, width)));
    // SAFETY: the result is new and holds this many values, which are zeroed before they are borrowed.
    let distribution = unsafe {
        let values = result.base().cast::<f32>();
        values.write_bytes(0, width);
        Some(std::slice::from_raw_parts_mut(values, width))
    };
    let node = &request.nodes[0];
    let task = Task { request, node, probabilities: None, report: &mut [], distribution };
    let mut scratch = Kept::<Scratch>::take();
    with_float!(logits.dtype(), T => {
        // SAFETY: the only output is a new tensor.
        let row = unsafe { logits.row::<T>(0) }.part(0, request.vocabulary);
        Ok(InstructionSet::active().run(DecideRow { row, task, scratch: &mut scratch }))
    })
}

struct Task<'a> {
    request: &'a Request<'a>,
    node: &'a Node<'a>,
    probabilities: Option<&'a Input<'a>>,
    /// Empty unless the request wants log-probabilities.
    report: &'a mut [u32],
    /// Zeros that are to become the probabilities of the draw, if those are wanted.
    distribution: Option<&'a mut [f32]>,
}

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
    fn decide<S: Simd, T: Float>(
        mut self,
        simd: S,
        row: Row<'_, T>,
        RowScratch { raw, processed, choice }: &mut RowScratch,
    ) -> Option<u32> {
        let (processes, reports) = (self.request.processes(self.node), !self.report.is_empty());
        if !processes && !reports {
            return self.choose(&Logits::scan(simd, row, &mut raw.maxima)?, choice);
        }
        processing::first_pass(simd, row, self.request, self.node, raw, processed)?;
        let token = match processes {
            true => self.choose(&processed.logits(simd, row.len())?, choice),
            false => self.choose(&Logits::scanned(simd, row, &raw.maxima)?, choice),
        }?;
        if reports && (token as usize) < row.len() {
            raw.report(simd, row, token, self.report);
        }
        Some(token)
    }

    fn choose<S: Simd, T: Float>(
        &mut self,
        logits: &Logits<'_, S, T>,
        scratch: &mut ChoiceScratch,
    ) -> Option<u32> {
        let selection = self.node.engine_selection();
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
