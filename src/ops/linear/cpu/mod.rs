//! A panel of input rows is widened to f32 once, and threads share out the weight's rows.
//!
//! A result is the sum of a few partial dot products, cut by the number of inputs alone. So a row has
//! the same bits in any batch, and whichever way the weights are read.

mod blocks;
mod columns;
mod rounding;
mod streams;

use std::ops::Range;

use candle_core::{DType, Result, WithDType};

use self::blocks::Blocks;
use self::columns::Columns;
use self::rounding::{PairUp, RoundToBf16};
use self::streams::Streams;
use crate::backend::cpu::{
    Input, NewOutput, Scratch, Widen, distribute, distribute_ranges, threads_for, with_float,
};
use crate::layout::Rows;
use crate::simd::dispatch::InstructionSet;
use crate::simd::products::{Matrix, bf16_pairs};
use crate::simd::row::{Row, in_place};
use crate::simd::{MAX_LANES, Simd};

/// A tile's rows of this many inputs, or pairs of them, stay in the first cache while weights stream past.
const MAX_INPUTS_PER_PASS: usize = 1024;
/// A panel has about this many elements, but no fewer rows than repay reading the weights again.
const PANEL_ELEMENTS: usize = 1 << 18;
const PANEL_ROWS: Range<usize> = 128..512;
const ROWS_WIDENED_AT_ONCE: usize = 16;

pub(super) fn run(
    out: &NewOutput<'_>,
    x: &Input<'_>,
    weight: &Input<'_>,
    bias: Option<&Input<'_>>,
    rounds: bool,
) -> Result<()> {
    let ((outputs, inputs), set) = (weight.layout().shape().dims2()?, InstructionSet::active());
    let (rows, stride) = (out.layout().shape().elem_count() / outputs, padded(inputs));
    let fewest_rows = size_factor(set) * PANEL_ROWS.start;
    let most_rows = (PANEL_ELEMENTS / stride).clamp(fewest_rows, PANEL_ROWS.end);
    let panel_rows = rows.div_ceil(rows.div_ceil(most_rows));
    let mut panel = Scratch::new("linear", panel_rows.saturating_mul(stride))?;
    let bias = bias.map(|bias| {
        let mut to = Scratch::new("linear", outputs)?;
        set.run(Widen {
            from: bias,
            first_row: 0,
            columns: 0..outputs,
            to: &mut to,
            stride: outputs,
        })?;
        Result::Ok(to)
    });
    let bias = bias.transpose()?;
    // The number of rows has no say in this, so that a row's bits ignore its batch.
    let is_paired = weight.dtype() == DType::BF16
        && (rounds || x.dtype() == DType::BF16)
        && has_contiguous_rows(weight)
        && bf16_pairs(set).is_some();

    for first_row in (0..rows).step_by(panel_rows) {
        let rows = first_row..rows.min(first_row + panel_rows);
        let panel = &mut panel[..rows.len() * stride];
        let work = size_of_val(panel);
        distribute(
            panel.chunks_mut(ROWS_WIDENED_AT_ONCE * stride).enumerate(),
            work,
            |(share, to)| {
                let first_row = first_row + share * ROWS_WIDENED_AT_ONCE;
                set.run(Widen { from: x, first_row, columns: 0..inputs, to, stride })?;
                if is_paired {
                    set.run(PairUp { rows: to, inputs });
                } else if rounds {
                    set.run(RoundToBf16(to));
                }
                Ok(())
            },
        )?;

        Job { out, weight, bias: bias.as_deref(), panel, is_paired, rows, inputs, outputs }
            .run(set)?;
    }
    Ok(())
}

/// AVX-512 finishes a panel or a block twice as soon, so it takes one twice as large to repay loading the
/// other and storing the results. Its processors have the larger L2 that this needs.
fn size_factor(set: InstructionSet) -> usize {
    if set == InstructionSet::Avx512 { 2 } else { 1 }
}

/// The stride of widened rows: an odd number of cache lines, so that they do not crowd a few cache sets.
fn padded(len: usize) -> usize {
    (len.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

/// Whether each of the weight's rows is one run of memory, which an empty row is not.
fn has_contiguous_rows(weight: &Input<'_>) -> bool {
    weight.layout().dims()[1] > 0 && Rows::new(weight.layout()).stride == 1
}

struct Job<'a> {
    out: &'a NewOutput<'a>,
    weight: &'a Input<'a>,
    bias: Option<&'a [f32]>,
    panel: &'a [f32],
    /// Whether each element of the panel holds two inputs in bf16, for the processor's dot product.
    is_paired: bool,
    /// The panel's, among all.
    rows: Range<usize>,
    inputs: usize,
    outputs: usize,
}

impl Job<'_> {
    fn run(&self, set: InstructionSet) -> Result<()> {
        let per_weight = self.weight.dtype().size_in_bytes() + self.rows.len() / 2;
        let work = (self.outputs * self.inputs).saturating_mul(per_weight);
        let pairs = bf16_pairs(set).filter(|_| self.is_paired);
        if self.rows.len() <= streams::MAX_ROWS && has_contiguous_rows(self.weight) {
            let streams = Streams::new(self);
            distribute_ranges(streams.claims(), work, |claims| match pairs {
                Some(pairs) => streams.multiply(pairs, claims),
                None => set.run((streams, claims)),
            })
        } else if !has_contiguous_rows(self.weight) && self.has_contiguous_columns() {
            let columns = Columns::new(self, threads_for(work));
            distribute_ranges(columns.claims(), work, |claims| set.run((columns, claims)))
        } else {
            let blocks = Blocks::new(self, set);
            distribute_ranges(blocks.claims(), work, |claims| match pairs {
                Some(pairs) => blocks.multiply(pairs, claims),
                None => set.run((blocks, claims)),
            })
        }
    }

    fn has_contiguous_columns(&self) -> bool {
        self.inputs > 0 && self.weight.layout().stride()[0] == 1
    }

    /// The weight's storage from this row on, and the stride of its rows.
    fn weights_from<W: WithDType>(&self, row: usize) -> (&[W], usize) {
        // SAFETY: the output is new.
        let (storage, layout) = (unsafe { self.weight.storage::<W>() }, self.weight.layout());
        let stride = layout.stride()[0];
        // The row may be one past the last, and nothing bounds the stride of a lone row.
        let start = row.saturating_mul(stride).saturating_add(layout.start_offset());
        (storage.get(start..).unwrap_or_default(), stride)
    }

    /// The inputs of each partial dot product. Without inputs there is one, which is empty.
    fn passes(&self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        let count = self.inputs.div_ceil(MAX_INPUTS_PER_PASS * self.depth()).max(1);
        let (inputs, len) = (self.inputs, self.inputs.div_ceil(count).next_multiple_of(64));
        (0..count).map(move |pass| inputs.min(pass * len)..inputs.min((pass + 1) * len))
    }

    #[inline(always)]
    fn panel(&self, pass: &Range<usize>) -> Matrix<'_, f32> {
        let dims = [self.rows.len(), pass.len().div_ceil(self.depth())];
        Matrix::new(&self.panel[pass.start / self.depth()..], dims, padded(self.inputs))
    }

    /// The inputs in each element of the panel.
    #[inline(always)]
    fn depth(&self) -> usize {
        1 + usize::from(self.is_paired)
    }

    /// Adds the bias to these columns of each row of `sums`, which lie `stride` apart, and stores them.
    ///
    /// # Safety
    /// The columns are of a claim that this thread has taken.
    unsafe fn store<S: Simd>(
        &self,
        simd: S,
        columns: Range<usize>,
        sums: &mut [f32],
        stride: usize,
    ) -> Result<()> {
        with_float!(self.out.dtype(), T => {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (row, sums) in self.rows.clone().zip(sums.chunks_mut(stride)) {
                        let sums = &mut sums[..columns.len()];
                        if let Some(bias) = self.bias {
                            add(simd, sums, &bias[columns.clone()]);
                        }
                        let start = row * self.outputs + columns.start;
                        // SAFETY: the output is new, and these columns are this thread's alone.
                        let out = unsafe { self.out.elements::<T>(start, columns.len()) };
                        out.convert_from(simd, Row::new(sums));
                    }
                },
            );
            Ok(())
        })
    }
}

fn add<S: Simd>(simd: S, sums: &mut [f32], more: &[f32]) {
    simd.vectorize(
        #[inline(always)]
        || {
            let (sums, to) = in_place(sums);
            to.combine_from(
                simd,
                [sums, Row::new(more)],
                #[inline(always)]
                |sum, more| simd.add(sum, more),
            );
        },
    );
}
