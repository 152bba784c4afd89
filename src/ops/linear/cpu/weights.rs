//! The two ways for a thread to read its share of the weight's rows.

use std::ops::Range;

use candle_core::{Result, WithDType};

use super::{Job, MOST_INPUTS_PER_PASS, Widen, add, padded};
use crate::backend::cpu::{Scratch, with_float};
use crate::layout::Rows;
use crate::simd::dispatch::Kernel;
use crate::simd::products::{Ahead, Matrix, dot_products};
use crate::simd::{Float, Simd};

/// A panel with more rows would push the weights out of the first cache as it passes over them.
const MOST_STREAMED_ROWS: usize = 32;
/// With more rows, widening each weight once is cheaper than widening it in every tile.
const MOST_ROWS_WITHOUT_WIDENING: usize = 9;
/// So few rows read weights steadily enough for the processor to fetch ahead by itself.
const MOST_ROWS_WITHOUT_FETCHING: usize = 3;
/// Bounds the sums that wait to be stored.
const MOST_STREAMED_SUMS: usize = 16 << 10;
/// A widened block stays in the second cache, beside the next one as it arrives.
const BLOCK_ELEMENTS: usize = 32 << 10;

impl Kernel for (&Job<'_>, Range<usize>) {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let (job, mut columns) = self;
        with_float!(job.weight.dtype(), W => {
            if job.rows.len() <= MOST_STREAMED_ROWS && job.inputs > 0 && Rows::new(job.weight.layout()).stride == 1 {
                while columns.len() >= Ahead::STREAMS {
                    let count = columns.len().min(MOST_STREAMED_SUMS / job.rows.len()) / Ahead::STREAMS * Ahead::STREAMS;
                    job.stream::<S, W>(simd, columns.start..columns.start + count)?;
                    columns.start += count;
                }
            }
            if columns.is_empty() { Ok(()) } else { job.widen_in_blocks::<S, W>(simd, columns) }
        })
    }
}

impl Job<'_> {
    /// The weight's storage from this row on, and the stride of its rows.
    fn weights_from<W: WithDType>(&self, row: usize) -> (&[W], usize) {
        // SAFETY: the output is new.
        let (storage, layout) = (unsafe { self.weight.storage::<W>() }, self.weight.layout());
        let stride = layout.stride()[0];
        (storage.get(layout.start_offset() + row * stride..).unwrap_or_default(), stride)
    }

    /// For a small batch. A tile takes one weight row from each quarter of
    /// `columns`, so that the processor sees four long streams.
    fn stream<S: Simd, W: Float + WithDType>(&self, simd: S, columns: Range<usize>) -> Result<()> {
        let ((weights, stride), quarter) =
            (self.weights_from::<W>(columns.start), columns.len() / Ahead::STREAMS);
        let (mut sums, passes) =
            (Scratch::new("linear", self.rows.len() * columns.len())?, self.passes());
        let mut products = [[0.0; Ahead::STREAMS]; MOST_STREAMED_ROWS];
        let widens =
            size_of::<W>() < size_of::<f32>() && self.rows.len() > MOST_ROWS_WITHOUT_WIDENING;
        let widened_stride = padded(self.inputs.min(MOST_INPUTS_PER_PASS));
        let mut widened = Scratch::new("linear", Ahead::STREAMS * widened_stride)?;
        for at in 0..quarter {
            for pass in passes.clone() {
                let tile = Matrix::new(
                    &weights[at * stride + pass.start..],
                    [Ahead::STREAMS, pass.len()],
                    quarter * stride,
                );
                let out = (products.as_flattened_mut(), Ahead::STREAMS);
                let ahead = if self.rows.len() > MOST_ROWS_WITHOUT_FETCHING {
                    Ahead::past(tile, stride)
                } else {
                    Ahead::NOTHING
                };
                if widens {
                    dot_products(
                        simd,
                        self.panel(&pass),
                        tile.widened(simd, &mut widened, widened_stride),
                        out,
                        ahead,
                    );
                } else {
                    dot_products(simd, self.panel(&pass), tile, out, ahead);
                }
                for (row, products) in products[..self.rows.len()].iter().enumerate() {
                    for (stream, product) in products.iter().enumerate() {
                        let sum = &mut sums[row * columns.len() + stream * quarter + at];
                        *sum = if pass.start == 0 { *product } else { *sum + product };
                    }
                }
            }
        }
        self.store(simd, columns.clone(), &mut sums, columns.len())
    }

    /// For a large batch, and for any view. Weights are widened a block at a time, and the whole panel
    /// passes over each.
    fn widen_in_blocks<S: Simd, W: Float + WithDType>(
        &self,
        simd: S,
        columns: Range<usize>,
    ) -> Result<()> {
        let stride = padded(self.inputs.min(MOST_INPUTS_PER_PASS));
        let block = (BLOCK_ELEMENTS / stride).min(128).next_multiple_of(16);
        let mut scratch = Scratch::new("linear", block * (stride + 2 * self.rows.len()))?;
        let (widened, tiles) = scratch.split_at_mut(block * stride);
        let (sums, latest) = tiles.split_at_mut(block * self.rows.len());
        for first in columns.clone().step_by(block) {
            let count = block.min(columns.end - first);
            let (later, row_stride) = self.weights_from::<W>(first + count);
            let next = Ahead::new(&later[..later.len().min(count * row_stride.min(self.inputs))]);
            for (index, pass) in self.passes().enumerate() {
                let to = &mut widened[..count * stride];
                Widen { from: self.weight, first_row: first, columns: pass.clone(), to, stride }
                    .run(simd)?;
                let weights = Matrix::new(widened, [count, pass.len()], stride);
                let products = if index == 0 { &mut *sums } else { &mut *latest };
                dot_products(
                    simd,
                    self.panel(&pass),
                    weights,
                    (products, block),
                    next.piece(index, self.passes().len()),
                );
                if index > 0 {
                    add(simd, sums, latest);
                }
            }
            self.store(simd, first..first + count, sums, block)?;
        }
        Ok(())
    }
}
