//! For a larger batch, and for any view. The whole panel passes over a block of the weight's rows, while
//! the next block is fetched, if the weight has no gaps.

use candle_core::{Result, WithDType};

use super::{Job, MAX_INPUTS_PER_PASS, Widen, add, has_contiguous_rows, padded, size_factor};
use crate::backend::cpu::{Claims, Scratch, with_float};
use crate::simd::dispatch::{InstructionSet, Kernel};
use crate::simd::products::{Ahead, Matrix, Multiplier, dot_products};
use crate::simd::{Float, MAX_LANES, Simd};

/// With more rows, a copy of the block in f32 is cheaper than widening it in every tile.
const MAX_ROWS_WITHOUT_COPY: usize = 48;
/// A copy stays in the second cache, beside the next block.
const COPY_ELEMENTS: usize = 32 << 10;
const MAX_COPIED_OUTPUTS: usize = 128;

/// A claim is one block.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a> {
    job: &'a Job<'a>,
    /// Of each block but the last.
    outputs: usize,
    /// `None` if the weights are read where they lie.
    copy_stride: Option<usize>,
}

impl<'a> Blocks<'a> {
    pub(super) fn new(job: &'a Job<'a>, set: InstructionSet) -> Self {
        let is_tall = job.rows.len() > MAX_ROWS_WITHOUT_COPY;
        let copies = (is_tall && !job.is_paired) || !has_contiguous_rows(job.weight);
        let copy_stride = copies.then(|| padded(job.inputs.min(MAX_INPUTS_PER_PASS)));
        let scale = size_factor(set);
        // Without a copy, short blocks end closer together. Each stores whole vectors of results.
        let outputs = match copy_stride {
            Some(stride) => MAX_COPIED_OUTPUTS.min(scale * COPY_ELEMENTS / stride),
            // Pairs need no widening. Their block has the bytes of a copy.
            None if is_tall => scale * COPY_ELEMENTS / MAX_INPUTS_PER_PASS,
            None => scale * MAX_LANES,
        };
        Self { job, outputs: outputs.next_multiple_of(MAX_LANES), copy_stride }
    }

    pub(super) fn claims(&self) -> usize {
        self.job.outputs.div_ceil(self.outputs)
    }

    pub(super) fn multiply<M: Multiplier<W>, W: Float + WithDType>(
        self,
        multiplier: M,
        claims: Claims<'_>,
    ) -> Result<()> {
        let simd = multiplier.simd();
        let Self { job, outputs, copy_stride } = self;
        let (copy_len, sums_len) = (outputs * copy_stride.unwrap_or(0), outputs * job.rows.len());
        let (mut scratch, passes) =
            (Scratch::new("linear", copy_len + 2 * sums_len)?, job.passes());
        let (copy, sums) = scratch.split_at_mut(copy_len);
        let (sums, latest) = sums.split_at_mut(sums_len);
        for first in claims.map(|claim| claim * outputs) {
            let count = outputs.min(job.outputs - first);
            let ((weights, stride), (later, _)) =
                (job.weights_from::<W>(first), job.weights_from::<W>(first + count));
            let next = Ahead::new(&later[..later.len().min(count * stride.min(job.inputs))]);
            for (index, pass) in passes.clone().enumerate() {
                let (panel, dims) = (job.panel(&pass), [count, pass.len()]);
                let out = (if index == 0 { &mut *sums } else { &mut *latest }, outputs);
                let ahead = next.piece(index, passes.len());
                if let Some(stride) = copy_stride {
                    let to = &mut copy[..count * stride];
                    Widen { from: job.weight, first_row: first, columns: pass, to, stride }
                        .run(simd)?;
                    dot_products(simd, panel, Matrix::new(copy, dims, stride), out, ahead);
                } else {
                    dot_products(
                        multiplier,
                        panel,
                        Matrix::new(&weights[pass.start..], dims, stride),
                        out,
                        ahead,
                    );
                }
                if index > 0 {
                    add(simd, sums, latest);
                }
            }
            // SAFETY: these columns are the claimed block.
            unsafe { job.store(simd, first..first + count, sums, outputs) }?;
        }
        Ok(())
    }
}

impl Kernel for (Blocks<'_>, Claims<'_>) {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let (blocks, claims) = self;
        with_float!(blocks.job.weight.dtype(), W => blocks.multiply::<S, W>(simd, claims))
    }
}
