//! For a weight that is stored by columns, as GPT-2's are. It is read where it lies, a column at a time.
//!
//! A dot product keeps a sum in each lane of a vector, and adds the lanes at its end. Here a lane's sums
//! for many outputs are a row of their own, and those rows are added in the same order. So the results
//! have the bits that a weight stored by rows gives, unless that one takes the bf16 dot product.

use std::ops::Range;

use candle_core::{Result, WithDType};

use super::{Job, MAX_INPUTS_PER_PASS, add, padded};
use crate::backend::cpu::{Claims, Scratch, with_float};
use crate::simd::dispatch::Kernel;
use crate::simd::products::{Ahead, Matrix, add_weighted_rows};
use crate::simd::{Float, MAX_LANES, Simd};

/// The input rows that pass over the weights together.
const MAX_ROWS: usize = 24;
/// This many sums stay in the first cache while the weights stream past.
const MAX_SUMS: usize = 4 << 10;
/// The columns that are read side by side. They often lie whole pages apart, and so share a cache set.
const COLUMNS_AT_ONCE: usize = 8;

/// A claim is a run of outputs.
#[derive(Clone, Copy)]
pub(super) struct Columns<'a> {
    job: &'a Job<'a>,
    /// Of each claim but the last.
    outputs: usize,
}

impl<'a> Columns<'a> {
    /// The runs are as long as the cache allows, and equally many for each of the `threads`.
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
        let (stride, most_rows) = (padded(outputs), job.rows.len().min(MAX_ROWS));
        let mut sums = Scratch::new("linear", job.rows.len() * stride)?;
        let mut partials = Scratch::new("linear", (1 + S::SUM_ORDER.len()) * most_rows * stride)?;
        let mut inputs = Scratch::new("linear", most_rows * MAX_INPUTS_PER_PASS / S::LANES)?;
        for first in claims.map(|claim| claim * outputs) {
            let outputs = first..job.outputs.min(first + outputs);
            for (group, sums) in sums.chunks_mut(most_rows * stride).enumerate() {
                let rows = group * most_rows..group * most_rows + sums.len() / stride;
                for pass in job.passes() {
                    let is_first = pass.start == 0;
                    let (rows, outputs, inputs) = (rows.clone(), outputs.clone(), &mut *inputs);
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
            // SAFETY: these columns of the output are the claimed run.
            unsafe { job.store(simd, outputs, &mut sums, stride) }?;
        }
        Ok(())
    }
}

/// One pass of some of the panel's rows over a run of outputs.
struct Product<'a> {
    job: &'a Job<'a>,
    rows: Range<usize>,
    outputs: Range<usize>,
    pass: Range<usize>,
    /// Between the sums of one row and the next.
    stride: usize,
    /// Room for the rows' inputs in one lane.
    inputs: &'a mut [f32],
}

impl Product<'_> {
    /// Sets `sums` to what `lane` holds once the lanes at these distances have been added to it.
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

    fn one_lane<S: Simd, W: Float + WithDType>(&mut self, simd: S, lane: usize, sums: &mut [f32]) {
        sums.fill(0.0);
        let (job, first) = (self.job, self.pass.start + lane);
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
                // Nothing bounds the stride of a lone column.
                column_stride.saturating_mul(S::LANES),
            );
            let inputs = Matrix::new(&self.inputs[start..], [self.rows.len(), columns], count);
            add_weighted_rows(simd, inputs, weights, (sums, self.stride), Ahead::new::<W>(&[]));
        }
        if count < self.pass.len().div_ceil(S::LANES) {
            // A dot product pads its last vector with zeros, which turn a sum of -0 into 0.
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
