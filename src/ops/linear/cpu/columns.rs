//! The linear layer for a weight that is stored by columns, as GPT-2's are. A thread claims a range
//! of outputs, and reads their weights in place, a column at a time.
//!
//! The order of the sums imitates the other kernels' dot product, in which lane `l` of a vector
//! sums the inputs `l`, `l + LANES`, `l + 2 * LANES`, ..., and the lanes are added at the end. Here
//! the sums that one lane would hold for many outputs form a row of their own, and those rows are
//! added in `Simd::SUM_ORDER`. So the results have the same bits as with a weight that is stored by
//! rows, unless that weight takes the bf16 dot product.

use std::ops::Range;

use candle_core::{Result, WithDType};

use super::{Job, MAX_INPUTS_PER_PASS, add, padded};
use crate::backend::cpu::{Claims, Scratch, with_float};
use crate::simd::dispatch::Kernel;
use crate::simd::products::{Matrix, Prefetch, add_weighted_rows};
use crate::simd::{Float, MAX_LANES, Simd};

/// The maximum number of input rows that pass over the weights together.
const MAX_ROWS: usize = 24;
/// The number of sums that stay in L1 while the weights stream past.
const MAX_SUMS: usize = 4 << 10;
/// The number of the weight's columns that are read side by side. It is small because columns often
/// lie whole memory pages apart, and so compete for one cache set.
const COLUMNS_AT_ONCE: usize = 8;

/// The division of a job into ranges of outputs. A claim is one range.
#[derive(Clone, Copy)]
pub(super) struct Columns<'a> {
    job: &'a Job<'a>,
    /// The number of outputs in each claim. The last claim may have fewer.
    outputs: usize,
}

impl<'a> Columns<'a> {
    /// Makes the claims as long as L1 allows, and aims at equally many for each of the `threads`.
    pub(super) fn new(job: &'a Job<'a>, threads: usize) -> Self {
        let longest = MAX_SUMS / job.rows.len().min(MAX_ROWS);
        let claims = job.outputs.div_ceil(longest).next_multiple_of(threads);
        Self { job, outputs: job.outputs.div_ceil(claims).next_multiple_of(4 * MAX_LANES) }
    }

    pub(super) fn claims(&self) -> usize {
        self.job.outputs.div_ceil(self.outputs)
    }

    fn multiply<S: Simd, W: Float + WithDType>(self, simd: S, claims: Claims<'_>) -> Result<()> {
        let Self { job, outputs } = self;
        let stride = padded(outputs);
        let max_rows = job.rows.len().min(MAX_ROWS);
        let mut sums = Scratch::new("linear", job.rows.len() * stride)?;
        // This holds one set of sums for the latest pass, and one for each level of `sum_lanes`.
        let mut partials = Scratch::new("linear", (1 + S::SUM_ORDER.len()) * max_rows * stride)?;
        let mut inputs = Scratch::new("linear", max_rows * MAX_INPUTS_PER_PASS / S::LANES)?;
        for first in claims.map(|claim| claim * outputs) {
            let outputs = first..job.outputs.min(first + outputs);
            for (group, sums) in sums.chunks_mut(max_rows * stride).enumerate() {
                let rows = group * max_rows..group * max_rows + sums.len() / stride;
                for pass in job.passes() {
                    let is_first = pass.start == 0;
                    let rows = rows.clone();
                    let outputs = outputs.clone();
                    let inputs = &mut *inputs;
                    let mut product = Product { job, rows, outputs, pass, stride, inputs };
                    if is_first {
                        product.sum_lanes::<S, W>(simd, S::SUM_ORDER, 0, sums, &mut partials);
                    } else {
                        let (latest, spare) = partials.split_at_mut(sums.len());
                        product.sum_lanes::<S, W>(simd, S::SUM_ORDER, 0, latest, spare);
                        add(simd, sums, latest);
                    }
                }
            }
            // SAFETY: these columns of the output are the range that this thread has claimed.
            unsafe { job.store(simd, outputs, &mut sums, stride) }?;
        }
        Ok(())
    }
}

/// One pass of some of the panel's rows over a range of outputs.
struct Product<'a> {
    job: &'a Job<'a>,
    rows: Range<usize>,
    outputs: Range<usize>,
    pass: Range<usize>,
    /// The distance from the sums of one input row to those of the next.
    stride: usize,
    /// Scratch memory for the inputs that fall into one lane, as `[row, input]`.
    inputs: &'a mut [f32],
}

impl Product<'_> {
    /// Sets `sums` to what `lane` of a dot product would hold after the rounds of its reduction
    /// that add lanes at these `distances`. `spare` has room for one set of sums per distance.
    fn sum_lanes<S: Simd, W: Float + WithDType>(
        &mut self,
        simd: S,
        distances: &[usize],
        lane: usize,
        sums: &mut [f32],
        spare: &mut [f32],
    ) {
        let Some((last, earlier)) = distances.split_last() else {
            return self.one_lane::<S, W>(simd, lane, sums);
        };
        let (partner, spare) = spare.split_at_mut(sums.len());
        self.sum_lanes::<S, W>(simd, earlier, lane, sums, spare);
        self.sum_lanes::<S, W>(simd, earlier, lane + last, partner, spare);
        add(simd, sums, partner);
    }

    /// Sets `sums` to what `lane` of a dot product would hold before its reduction: the sum over
    /// every `S::LANES`-th input of the pass, starting at `lane`.
    fn one_lane<S: Simd, W: Float + WithDType>(&mut self, simd: S, lane: usize, sums: &mut [f32]) {
        sums.fill(0.0);
        let job = self.job;
        let first = self.pass.start + lane;
        let count = self.pass.len().saturating_sub(lane).div_ceil(S::LANES);
        if count == 0 {
            return;
        }
        for (row, to) in self.rows.clone().zip(self.inputs.chunks_mut(count)) {
            let from = job.panel[row * padded(job.inputs) + first..].iter().step_by(S::LANES);
            to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
        }
        let (weights, _) = job.weights_from::<W>(self.outputs.start);
        let column_stride = job.weight.layout().stride()[1];
        for start in (0..count).step_by(COLUMNS_AT_ONCE) {
            let columns = COLUMNS_AT_ONCE.min(count - start);
            let weights = Matrix::new(
                &weights[(first + start * S::LANES) * column_stride..],
                [columns, self.outputs.len()],
                // This saturates because a weight with a single column may have any stride.
                column_stride.saturating_mul(S::LANES),
            );
            let inputs = Matrix::new(&self.inputs[start..], [self.rows.len(), columns], count);
            add_weighted_rows(simd, inputs, weights, (sums, self.stride), Prefetch::new::<W>(&[]));
        }
        if count < self.pass.len().div_ceil(S::LANES) {
            // This lane lies in the zero padding of a dot product's last vector. Adding that zero
            // turns a sum of -0 into 0, so the same is done here.
            sums.iter_mut().for_each(|sum| *sum += 0.0);
        }
    }
}

impl Kernel for (Columns<'_>, Claims<'_>) {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let (columns, claims) = self;
        with_float!(columns.job.weight.dtype(), W => columns.multiply::<S, W>(simd, claims))
    }
}
