//! The linear layer for a larger batch, and for a weight with any strides.
//!
//! A thread claims a block of the weight's rows, and passes the whole panel over it. Meanwhile it
//! prefetches the next block, which works if the weight has no gaps between its rows. A block is
//! first copied to f32 if its rows are not contiguous, or if the panel is tall and not in bf16
//! pairs.

use candle_core::{Result, WithDType};

use super::{Job, MAX_INPUTS_PER_PASS, Widen, add, has_contiguous_rows, padded, size_factor};
use crate::backend::cpu::{Claims, Scratch, with_float};
use crate::simd::dispatch::{InstructionSet, Kernel};
use crate::simd::products::{Matrix, Multiplier, Prefetch, dot_products};
use crate::simd::{Float, MAX_LANES, Simd};

/// For a panel with more rows than this, copying a block to f32 once is cheaper than widening it in
/// every tile.
const MAX_ROWS_WITHOUT_COPY: usize = 48;
/// The number of elements in a block's f32 copy, before `size_factor`. A copy of this size stays in
/// L2, beside the next block.
const COPY_ELEMENTS: usize = 32 << 10;
/// The maximum number of the weight's rows in a block that is copied.
const MAX_COPIED_OUTPUTS: usize = 128;

/// The division of a job into blocks of the weight's rows. A claim is one block.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a> {
    job: &'a Job<'a>,
    /// The number of outputs in each block. The last block may have fewer.
    outputs: usize,
    /// The row stride of a block's f32 copy, or `None` if the weights are read in place.
    copy_stride: Option<usize>,
}

impl<'a> Blocks<'a> {
    pub(super) fn new(job: &'a Job<'a>, set: InstructionSet) -> Self {
        let is_tall = job.rows.len() > MAX_ROWS_WITHOUT_COPY;
        let copies = (is_tall && !job.is_paired) || !has_contiguous_rows(job.weight);
        let copy_stride = copies.then(|| padded(job.inputs.min(MAX_INPUTS_PER_PASS)));
        let scale = size_factor(set);
        // Without a copy, blocks are short, so that the threads finish closer together. The length
        // is rounded up so that each block stores whole vectors of results.
        let outputs = match copy_stride {
            Some(stride) => MAX_COPIED_OUTPUTS.min(scale * COPY_ELEMENTS / stride),
            // A tall panel without a copy is in bf16 pairs, which need no widening. Its block takes
            // as many bytes per pass as a copy would.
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
        let copy_len = outputs * copy_stride.unwrap_or(0);
        let sums_len = outputs * job.rows.len();
        // The scratch memory is `[ copy of the block | sums | products of the latest pass ]`.
        let mut scratch = Scratch::new("linear", copy_len + 2 * sums_len)?;
        let passes = job.passes();
        let (copy, sums) = scratch.split_at_mut(copy_len);
        let (sums, latest) = sums.split_at_mut(sums_len);
        for first in claims.map(|claim| claim * outputs) {
            let count = outputs.min(job.outputs - first);
            let (weights, stride) = job.weights_from::<W>(first);
            let (later, _) = job.weights_from::<W>(first + count);
            let next_block =
                Prefetch::new(&later[..later.len().min(count * stride.min(job.inputs))]);
            for (index, pass) in passes.clone().enumerate() {
                let panel = job.panel(&pass);
                let dims = [count, pass.len()];
                let out = (if index == 0 { &mut *sums } else { &mut *latest }, outputs);
                let ahead = next_block.piece(index, passes.len());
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
            // SAFETY: these columns are the block that this thread has claimed.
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
