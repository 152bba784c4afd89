//! The CPU kernel of the linear layer.
//!
//! The rows of `x` are processed in *panels*. Each panel is widened to f32 once, and then threads
//! divide the weight's rows, that is, the outputs. A *claim* is the unit of outputs that a thread
//! takes at a time. `Job::run` picks one of three ways to read the weight:
//!
//! - `streams`, for a few input rows and a weight with contiguous rows;
//! - `columns`, for a weight that is stored by columns;
//! - `blocks`, for everything else.
//!
//! Each result is the sum of a few partial dot products, one for each *pass* over a range of the
//! inputs. The number of rows has no effect on those ranges. So a row has the same bits in any
//! batch, and whichever way the weights are read.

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

/// The maximum length of a pass, in inputs or in pairs of bf16 inputs. A tile's input rows of this
/// length stay in L1 while the weights stream past.
const MAX_INPUTS_PER_PASS: usize = 1024;
/// The number of elements that a panel aims for, within the limits of `PANEL_ROWS`.
const PANEL_ELEMENTS: usize = 1 << 18;
/// The bounds on a panel's maximum number of rows. Each panel reads all weights again, which fewer
/// rows would not repay.
const PANEL_ROWS: Range<usize> = 128..512;
/// The number of a panel's rows that a thread widens at a time.
const ROWS_WIDENED_AT_ONCE: usize = 16;

/// Sets `out` to `x Wᵀ + b`. If `rounds` is set, `x` is first rounded to bf16.
pub(super) fn run(
    out: &NewOutput<'_>,
    x: &Input<'_>,
    weight: &Input<'_>,
    bias: Option<&Input<'_>>,
    rounds: bool,
) -> Result<()> {
    let (outputs, inputs) = weight.layout().shape().dims2()?;
    let set = InstructionSet::active();
    let rows = out.layout().shape().elem_count() / outputs;
    let stride = padded(inputs);
    let min_rows = size_factor(set) * PANEL_ROWS.start;
    let max_rows = (PANEL_ELEMENTS / stride).clamp(min_rows, PANEL_ROWS.end);
    // Use as few panels as possible, and make them about equally tall.
    let panel_rows = rows.div_ceil(rows.div_ceil(max_rows));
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
    // The bf16 dot product sums in another order. This choice ignores the number of rows, so that a
    // row's bits do not depend on its batch.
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
            |(piece, to)| {
                let first_row = first_row + piece * ROWS_WIDENED_AT_ONCE;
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

/// The factor by which panels and blocks grow on this instruction set.
///
/// AVX-512 computes twice as fast. So a panel must be twice as large to repay loading a block of
/// weights, and a block twice as large to repay loading the panel and storing the results.
/// Processors with AVX-512 have the larger L2 that this needs.
fn size_factor(set: InstructionSet) -> usize {
    if set == InstructionSet::Avx512 { 2 } else { 1 }
}

/// The stride for f32 rows of `len` elements. It is an odd number of cache lines, so that the rows
/// do not crowd into a few cache sets.
fn padded(len: usize) -> usize {
    (len.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

/// Whether each of the weight's rows is contiguous in memory. Empty rows do not count as
/// contiguous.
fn has_contiguous_rows(weight: &Input<'_>) -> bool {
    weight.layout().dims()[1] > 0 && Rows::new(weight.layout()).stride == 1
}

/// The product of one panel with the whole weight.
struct Job<'a> {
    out: &'a NewOutput<'a>,
    weight: &'a Input<'a>,
    bias: Option<&'a [f32]>,
    /// The widened input rows, which start `padded(inputs)` elements apart.
    panel: &'a [f32],
    /// Whether each element of the panel holds two inputs in bf16, for the processor's bf16 dot
    /// product.
    is_paired: bool,
    /// The rows of `x`, and of the output, that the panel covers.
    rows: Range<usize>,
    inputs: usize,
    outputs: usize,
}

impl Job<'_> {
    /// Picks the way to read the weight, and distributes its claims over the threads.
    fn run(&self, set: InstructionSet) -> Result<()> {
        let work_per_weight = self.weight.dtype().size_in_bytes() + self.rows.len() / 2;
        let work = (self.outputs * self.inputs).saturating_mul(work_per_weight);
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

    /// Returns the weight's storage from the start of `row` on, and the stride of its rows.
    fn weights_from<W: WithDType>(&self, row: usize) -> (&[W], usize) {
        // SAFETY: the output is a new tensor, so it does not lie in the weight's storage.
        let storage = unsafe { self.weight.storage::<W>() };
        let layout = self.weight.layout();
        let stride = layout.stride()[0];
        // The arithmetic saturates because `row` may be one past the last row, and a weight with a
        // single row may have any stride.
        let start = row.saturating_mul(stride).saturating_add(layout.start_offset());
        (storage.get(start..).unwrap_or_default(), stride)
    }

    /// The range of inputs for each pass, that is, for each partial dot product. A layer without
    /// inputs has one pass, which is empty.
    fn passes(&self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        let count = self.inputs.div_ceil(MAX_INPUTS_PER_PASS * self.depth()).max(1);
        let inputs = self.inputs;
        let len = inputs.div_ceil(count).next_multiple_of(64);
        (0..count).map(move |pass| inputs.min(pass * len)..inputs.min((pass + 1) * len))
    }

    /// The columns of the panel that hold the inputs of `pass`.
    #[inline(always)]
    fn panel(&self, pass: &Range<usize>) -> Matrix<'_, f32> {
        let dims = [self.rows.len(), pass.len().div_ceil(self.depth())];
        Matrix::new(&self.panel[pass.start / self.depth()..], dims, padded(self.inputs))
    }

    /// The number of inputs that each element of the panel holds.
    #[inline(always)]
    fn depth(&self) -> usize {
        1 + usize::from(self.is_paired)
    }

    /// Adds the bias to `sums`, and stores them in these `columns` of the output. `sums` has a row
    /// for each row of the panel, and its rows start `stride` elements apart.
    ///
    /// # Safety
    /// The columns belong to a claim that this thread has taken, so no other thread touches them.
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
                        // SAFETY: the output is new, so no input lies in its storage. The caller
                        // guarantees that no other thread touches these columns.
                        let out = unsafe { self.out.elements::<T>(start, columns.len()) };
                        out.convert_from(simd, Row::new(sums));
                    }
                },
            );
            Ok(())
        })
    }
}

/// Adds `more` to `sums`, element by element.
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
