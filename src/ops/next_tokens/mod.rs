//! The operator behind every call of a `Sampler`: it finds the token that follows each node of each
//! request's tree.
//!
//! A node is one row of logits. The row is *processed*, which applies its biases, penalties and
//! mask, and `random_sample`'s kernels draw from it. Where the drafts come with probabilities,
//! rejection sampling then replaces that token. Either way, a draft is accepted exactly if it
//! equals its parent's token. So a device returns only tokens, and the reports from which the host
//! computes log-probabilities. The result is one vector of `u32`:
//!
//! ```text
//! [ a token for each row | a report for each row whose request wants log-probabilities ]
//! ```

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
use crate::backend::{self, Allocating, One, Operator, Spare, operands};

/// Runs `requests`, whose nodes are the rows of `logits` in order. `spare` lends the device memory
/// of an earlier call, and receives this call's.
///
/// # Safety
/// Both tensors are matrices of floats on one device, and each request stays within them as the
/// fields of [`Request`] require. There is at least one request.
pub(crate) unsafe fn next_tokens<'a>(
    requests: &'a [Request<'a>],
    logits: &Tensor,
    probabilities: Option<&Tensor>,
    spare: Option<&Spare>,
) -> Result<Outcome<'a>> {
    let operator = NextTokens::new(requests);
    // The call takes the spare memory for itself, and gives it back only after the read-back has
    // waited for the launches that use it.
    spare.inspect(|spare| spare.move_to(&operator.spare));
    // SAFETY: the caller guarantees what `NextTokens` needs: the inputs are floats on one device,
    // and hold every row and token that the requests name.
    let result = unsafe { backend::allocate(&operator, Inputs { logits, probabilities }) };
    let result = backend::read_back(&result?)?;
    spare.inspect(|spare| operator.spare.move_to(spare));
    Ok(Outcome { result, operator })
}

/// A call's result on the host. Only the nodes on each request's accepted path are sure to have
/// been computed, because the CPU skips the others.
pub(crate) struct Outcome<'a> {
    operator: NextTokens<'a>,
    result: Vec<u32>,
}

impl Outcome<'_> {
    /// Returns the row of the logits that belongs to a request's node.
    pub(crate) fn row(&self, request: usize, node: usize) -> usize {
        self.operator.starts[request].row + node
    }

    /// Returns a node's token, or the failure code in its place: `NO_TOKEN`, [`NAN_IN_ROW`] or
    /// [`BAD_PROBABILITIES`].
    pub(crate) fn token(&self, request: usize, node: usize) -> u32 {
        self.result[self.row(request, node)]
    }

    /// Returns a node's report, if its request wants log-probabilities. The report has a meaning
    /// only if the node has a token.
    pub(crate) fn report(&self, request: usize, node: usize) -> Option<Report<'_>> {
        let len = self.operator.requests[request].report_len();
        let start = self.operator.starts[request].report + node * len;
        (len > 0).then(|| Report::new(&self.result[start..][..len]))
    }
}

/// Where a request's part of the result starts.
#[derive(Clone, Copy)]
struct Start {
    /// The request's first row of logits, which is also the index of its first token.
    row: usize,
    /// The index of the first element of the request's first report.
    report: usize,
}

operands! {
    struct Inputs<T> {
        logits: T,
        /// The drafts' probabilities, if any node has a [`Rejection`].
        probabilities: Option<T>,
    }
}

/// A checked call. The result is a token for each row, then a [`Report`] for each row that wants
/// one.
struct NextTokens<'a> {
    requests: &'a [Request<'a>],
    starts: Vec<Start>,
    /// The number of `u32`s in the result.
    result_len: usize,
    spare: Spare,
}

impl<'a> NextTokens<'a> {
    fn new(requests: &'a [Request<'a>]) -> Self {
        let rows = requests.iter().map(|request| request.nodes.len()).sum();
        let mut next = Start { row: 0, report: rows };
        let mut starts = Vec::new();
        for request in requests {
            starts.push(next);
            next.row += request.nodes.len();
            next.report += request.nodes.len() * request.report_len();
        }
        Self { requests, starts, result_len: next.report, spare: Spare::default() }
    }
}

// SAFETY: each request names only rows and tokens that the inputs have, and the result has room for
// all the tokens and reports that `new` counted.
unsafe impl Operator for NextTokens<'_> {
    type Outputs = One;
    type Inputs = Inputs;

    fn name(&self) -> &'static str {
        "Sampler"
    }

    unsafe fn cpu(&self, out: Output<'_>, inputs: Inputs<Input<'_>>) -> Result<()> {
        cpu::run(self, &out.as_new()?, &inputs.logits, inputs.probabilities.as_ref())
    }

    fn gpu(&self, plan: &mut Plan, out: View<'_>, inputs: Inputs<View<'_>>) -> Result<()> {
        gpu::plan(plan, self, out.buffer, inputs.logits, inputs.probabilities)
    }

    fn spare(&self) -> Option<&Spare> {
        Some(&self.spare)
    }
}

// SAFETY: the CPU kernel zeroes the result first. A GPU stores every row's token before it loads
// any, and then stores every element of each report.
unsafe impl Allocating for NextTokens<'_> {
    fn result(&self, _: &Inputs<&Tensor>) -> (Shape, DType) {
        (self.result_len.into(), DType::U32)
    }
}
