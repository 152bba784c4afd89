//! The path that all sampling and verifying takes: check each request, run them together as one
//! `next_tokens`, and advance those that succeed.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor, TensorId};

use super::request::{placeholder, request};
use super::{Proposal, RowFailure, Sample, Sampler, Verdict};
use crate::backend::cpu::fits_in_memory;
use crate::backend::{Spare, check_host_storage};
use crate::error::Check;
use crate::ops::next_tokens::{Outcome, Request, next_tokens};
use crate::ops::random_sample::check_logits;

/// Draws one token for each request, by verifying a proposal without drafts.
pub(super) fn sample<'a>(
    check: Check,
    requests: impl IntoIterator<Item = (&'a mut Sampler, Option<&'a [u32]>)>,
    logits: &Tensor,
) -> Result<Vec<Result<Sample>>> {
    let batch = requests.into_iter().map(|(sampler, mask)| (sampler, Proposal::undrafted(mask)));
    let verdicts = run(check, batch.collect(), logits, "sampler")?;
    Ok(verdicts.into_iter().map(|verdict| Ok(verdict?.samples.swap_remove(0))).collect())
}

/// Verifies each request's proposal. `check` names the public call in any error.
pub(crate) fn verify(
    check: Check,
    batch: Vec<(&mut Sampler, Proposal<'_>)>,
    logits: &Tensor,
) -> Result<Vec<Result<Verdict>>> {
    run(check, batch, logits, "root and draft")
}

/// Runs a batch. The outer error fails the whole call, and an inner one fails only its request.
/// `item` says what a row of `logits` stands for, in the error for a wrong shape.
fn run(
    check: Check,
    mut batch: Vec<(&mut Sampler, Proposal<'_>)>,
    logits: &Tensor,
    item: &str,
) -> Result<Vec<Result<Verdict>>> {
    let rows = batch.iter().map(|(_, proposal)| proposal.nodes()).sum();
    let width = check_logits(check, logits, rows, item)?;
    if batch.is_empty() {
        return Ok(Vec::new());
    }
    let spare = logits.device().is_cuda().then(|| share_spare(&mut batch));
    let mut probabilities = Probabilities::default();
    let checked = batch.iter().map(|(sampler, proposal)| {
        let vocabulary = sampler.params.vocabulary_within(check, width)?;
        proposal.check(check, logits, width, vocabulary)?;
        let uses_rejection = proposal.nodes() > 1 && !sampler.params.is_greedy();
        let first_row =
            proposal.probabilities.filter(|_| uses_rejection).map(|own| probabilities.add(own));
        Ok(request(sampler, proposal, vocabulary, first_row))
    });
    let (requests, checks): (Vec<_>, Vec<Result<()>>) = checked
        .zip(&batch)
        .map(|(request, (_, proposal))| match request {
            Ok(request) => (request, Ok(())),
            Err(refusal) => (placeholder(proposal.nodes(), width), Err(refusal)),
        })
        .unzip();

    let probabilities = probabilities.joined(check)?;
    // SAFETY: the batch is not empty, and `check_logits` has shown that the logits are floats with
    // a row for each node. Each proposal's check has shown that its tokens, masks and probabilities
    // fit the logits. A request that failed its checks has become a placeholder, which has none of
    // those.
    let outcome =
        unsafe { next_tokens(&requests, logits, probabilities.as_ref(), spare.as_deref()) }?;
    let verdicts = checks.into_iter().zip(&requests).enumerate();
    let verdicts: Vec<_> = verdicts
        .map(|(index, (checked, request))| {
            checked.and_then(|()| walk(check, &outcome, index, request))
        })
        .collect();
    for ((sampler, _), verdict) in batch.into_iter().zip(&verdicts) {
        for sample in verdict.iter().flat_map(Verdict::samples) {
            sampler.history.push(sample.token());
        }
    }
    Ok(verdicts)
}

/// Makes all samplers of a batch share one store of device memory, so that the memory lasts while
/// requests come and go.
fn share_spare(batch: &mut [(&mut Sampler, Proposal<'_>)]) -> Arc<Spare> {
    let spare = batch.iter().find_map(|(sampler, _)| sampler.spare.clone()).unwrap_or_default();
    batch.iter_mut().for_each(|(sampler, _)| sampler.spare = Some(spare.clone()));
    spare
}

/// Builds the verdict of request `index`, by following from the root each draft that equals its
/// parent's token.
fn walk(
    check: Check,
    outcome: &Outcome<'_>,
    index: usize,
    request: &Request<'_>,
) -> Result<Verdict> {
    let mut verdict = Verdict { accepted: Vec::new(), samples: Vec::new() };
    let mut next = Some(0);
    while let Some(node) = next {
        let token = outcome.token(index, node);
        match RowFailure::of_token(token) {
            // The draft that led here becomes the next token, and the request fails a step later.
            Some(RowFailure::NotANumber | RowFailure::NothingAllowed) if node > 0 => break,
            Some(failure) => return Err(failure.refusal(check, outcome.row(index, node))),
            None => {}
        }
        // Node 0 is the root, and node `n` is draft `n - 1`.
        verdict.accepted.extend(node.checked_sub(1));
        verdict.samples.push(Sample::new(token, outcome.report(index, node).as_ref()));
        next = request.nodes[node].child(token);
    }
    Ok(verdict)
}

/// The distinct tensors of draft probabilities in a call. The operator takes them as one tensor.
#[derive(Default)]
struct Probabilities<'a> {
    tensors: Vec<&'a Tensor>,
    /// The row of the joined tensor at which each tensor starts.
    first_rows: HashMap<TensorId, usize>,
    /// The number of rows in all the tensors together.
    rows: usize,
}

impl<'a> Probabilities<'a> {
    /// Adds the matrix `tensor` unless it is there already, and returns the row of the joined
    /// tensor at which it starts.
    fn add(&mut self, tensor: &'a Tensor) -> usize {
        *self.first_rows.entry(tensor.id()).or_insert_with(|| {
            let first_row = self.rows;
            self.tensors.push(tensor);
            self.rows = first_row.saturating_add(tensor.dims()[0]);
            first_row
        })
    }

    /// Returns the rows of all tensors as one tensor, which is a copy only if there are several.
    fn joined(&self, check: Check) -> Result<Option<Tensor>> {
        match self.tensors[..] {
            [] => Ok(None),
            [only] => Ok(Some(only.clone())),
            [first, ..] => {
                self.tensors.iter().try_for_each(|tensor| check_host_storage(tensor))?;
                // A broadcast view can be far larger than its storage, so its copy may not fit in
                // memory.
                let rows = self.rows;
                let width = first.dims()[1];
                if first.device().is_cpu() && !fits_in_memory::<f32>(rows.saturating_mul(width)) {
                    let found = format_args!("have {rows} rows of {width} in all");
                    return Err(check.refusal(
                        "probabilities",
                        found,
                        "one tensor, or several whose copy fits in memory",
                    ));
                }
                let same_dtype = self.tensors.iter().all(|tensor| tensor.dtype() == first.dtype());
                // Before sm_80, candle can convert bf16 to f32, but cannot concatenate it.
                let can_concatenate = !(first.device().is_cuda() && first.dtype() == DType::BF16);
                let dtype = if same_dtype && can_concatenate { first.dtype() } else { DType::F32 };
                let parts = self.tensors.iter().map(|tensor| tensor.detach().to_dtype(dtype));
                Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0).map(Some)
            }
        }
    }
}
