//! What a `Sampler` asks of a device: the token that follows each node of each request's tree.
//!
//! A node is one row of logits. The row is processed, and `random_sample`'s engine draws from it.
//! Where the drafts come with probabilities, rejection sampling then replaces that token. Either way
//! a draft is accepted exactly if it equals its parent's token, so tokens are all that a device
//! returns, beside what log-probabilities are made from.

mod cpu;
mod distribution;
mod gpu;
mod records;
mod report;
mod request;

use candle_core::{DType, Result, Shape, Tensor};

pub(crate) use self::distribution::distribution;
pub(crate) use self::records::{
    BAD_PROBABILITIES, EditChange, NAN_IN_ROW, Penalties, TokenEdit, Trial,
};
pub(crate) use self::report::Report;
pub(crate) use self::request::{Node, Rejection, Request};
use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, Operator, Spare};

/// Runs `requests`, whose nodes are the rows of `logits` in order.
///
/// # Safety
/// Both tensors are matrices of floats on one device, and each request keeps within them as [`Request`]
/// says. There is at least one request.
pub(crate) unsafe fn next_tokens<'a>(
    requests: &'a [Request<'a>],
    logits: &Tensor,
    probabilities: Option<&Tensor>,
    spare: Option<&Spare>,
) -> Result<Outcome<'a>> {
    let operator = NextTokens::new(requests);
    // The call has the memory to itself, and gives it back only once the read-back has waited for it.
    spare.inspect(|spare| spare.move_to(&operator.spare));
    // SAFETY: the caller's promise.
    let words = unsafe {
        match probabilities {
            Some(probabilities) => backend::allocate(&operator, [logits, probabilities]),
            None => backend::allocate(&operator, [logits]),
        }
    };
    let words = backend::read_back(&words?)?;
    spare.inspect(|spare| operator.spare.move_to(spare));
    Ok(Outcome { words, operator })
}

/// The result on the host. It is sure to cover only the nodes on each request's accepted path.
pub(crate) struct Outcome<'a> {
    operator: NextTokens<'a>,
    words: Vec<u32>,
}

impl Outcome<'_> {
    pub(crate) fn row(&self, request: usize, node: usize) -> usize {
        self.operator.starts[request].row + node
    }

    /// A token, `NO_TOKEN`, [`NAN_IN_ROW`] or [`BAD_PROBABILITIES`].
    pub(crate) fn token(&self, request: usize, node: usize) -> u32 {
        self.words[self.row(request, node)]
    }

    /// For a node that has a token, if its request wants log-probabilities.
    pub(crate) fn report(&self, request: usize, node: usize) -> Option<Report<'_>> {
        let words = self.operator.requests[request].report_words();
        let start = self.operator.starts[request].report + node * words;
        (words > 0).then(|| Report::new(&self.words[start..][..words]))
    }
}

/// Where a request's part of the result starts.
#[derive(Clone, Copy)]
struct Start {
    row: usize,
    report: usize,
}

/// Inputs: the logits, and the draft's probabilities if any node has a [`Rejection`]. The result is
/// a token per row, then a [`Report`] for each row that wants one.
struct NextTokens<'a> {
    requests: &'a [Request<'a>],
    starts: Vec<Start>,
    words: usize,
    spare: Spare,
}

impl<'a> NextTokens<'a> {
    fn new(requests: &'a [Request<'a>]) -> Self {
        let rows = requests.iter().map(|request| request.nodes.len()).sum();
        let (mut next, mut starts) = (Start { row: 0, report: rows }, Vec::new());
        for request in requests {
            starts.push(next);
            next.row += request.nodes.len();
            next.report += request.nodes.len() * request.report_words();
        }
        Self { requests, starts, words: next.report, spare: Spare::default() }
    }
}

// SAFETY: each request keeps within the inputs' rows, and the result has the words that `new` counted.
unsafe impl Operator for NextTokens<'_> {
    fn name(&self) -> &'static str {
        "Sampler"
    }

    unsafe fn cpu(&self, outputs: &[Output<'_>], inputs: &[Input<'_>]) -> Result<()> {
        cpu::run(self, &outputs[0].as_new()?, &inputs[0], inputs.get(1))
    }

    fn gpu(&self, plan: &mut Plan, outputs: &[View<'_>], inputs: &[View<'_>]) -> Result<()> {
        gpu::plan(plan, self, outputs[0].buffer, inputs[0], inputs.get(1).copied())
    }

    fn spare(&self) -> Option<&Spare> {
        Some(&self.spare)
    }
}

// SAFETY: the CPU zeroes the result first. A GPU stores every row's token before it loads any, and
// then every word of each report.
unsafe impl Allocating for NextTokens<'_> {
    fn result(&self, _: &Shape, _: DType) -> (Shape, DType) {
        (self.words.into(), DType::U32)
    }
}
