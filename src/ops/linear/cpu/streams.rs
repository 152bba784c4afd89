//! The linear layer for a batch of a few rows, whose speed is bound by memory bandwidth.
//!
//! The weight's rows are cut into four quarters, the streams, and a tile takes one row from each. A
//! thread claims consecutive tiles, so it reads four long streams side by side:
//!
//! ```text
//! weight rows   [ stream 0    | stream 1    | stream 2    | stream 3    ]
//! tile            0 1 2 ...     0 1 2 ...     0 1 2 ...     0 1 2 ...
//! ```

use candle_core::{Result, WithDType};

use super::Job;
use crate::backend::cpu::{Claims, Scratch, with_float};
use crate::simd::dispatch::Kernel;
use crate::simd::products::{Matrix, Multiplier, STREAMS, dot_streams};
use crate::simd::{Float, Simd};

/// The maximum number of input rows. With more, AVX2 lacks the registers for a tile as wide as
/// [`STREAMS`].
pub(super) const MAX_ROWS: usize = 3;
/// The minimum number of weights in a full claim, which repays the cost of taking it.
const CLAIM_ELEMENTS: usize = 32 << 10;

/// The division of a job into streams. A claim is `tiles_per_claim` consecutive tiles. The weight's
/// rows must be contiguous, and not empty.
#[derive(Clone, Copy)]
pub(super) struct Streams<'a> {
    job: &'a Job<'a>,
    /// The number of the weight's rows in each stream. The last streams may have fewer.
    length: usize,
    tiles_per_claim: usize,
}

impl<'a> Streams<'a> {
    pub(super) fn new(job: &'a Job<'a>) -> Self {
        let tiles_per_claim = (CLAIM_ELEMENTS / STREAMS).div_ceil(job.inputs).next_multiple_of(4);
        Self { job, length: job.outputs.div_ceil(STREAMS), tiles_per_claim }
    }

    pub(super) fn claims(&self) -> usize {
        self.length.div_ceil(self.tiles_per_claim)
    }

    pub(super) fn multiply<M: Multiplier<W>, W: Float + WithDType>(
        self,
        multiplier: M,
        claims: Claims<'_>,
    ) -> Result<()> {
        match self.job.rows.len() {
            1 => self.multiply_rows::<M, W, 1>(multiplier, claims),
            2 => self.multiply_rows::<M, W, 2>(multiplier, claims),
            _ => self.multiply_rows::<M, W, MAX_ROWS>(multiplier, claims),
        }
    }

    fn multiply_rows<M: Multiplier<W>, W: Float + WithDType, const ROWS: usize>(
        self,
        multiplier: M,
        claims: Claims<'_>,
    ) -> Result<()> {
        let Self { job, length, tiles_per_claim } = self;
        let (weights, stride) = job.weights_from::<W>(0);
        let passes = job.passes();
        // The sums of one claim are laid out as `[stream, input row, tile]`.
        let mut scratch = Scratch::new("linear", STREAMS * ROWS * tiles_per_claim)?;
        let sums = &mut *scratch;
        for first in claims.map(|claim| claim * tiles_per_claim) {
            let end = length.min(first + tiles_per_claim);
            multiplier.compile(
                #[inline(always)]
                || {
                    for tile in first..end {
                        let streams = (0..STREAMS)
                            .filter(|stream| tile + stream * length < job.outputs)
                            .count();
                        for pass in passes.clone() {
                            let from = &weights[tile * stride + pass.start..];
                            let rows = Matrix::new(from, [streams, pass.len()], length * stride);
                            let products =
                                dot_streams::<M, W, ROWS>(multiplier, job.panel(&pass), rows);
                            for (row, products) in products.iter().enumerate() {
                                for (stream, product) in products.iter().enumerate() {
                                    let sum = &mut sums
                                        [(stream * ROWS + row) * tiles_per_claim + tile - first];
                                    *sum = if pass.start == 0 { *product } else { *sum + product };
                                }
                            }
                        }
                    }
                },
            );
            for (stream, sums) in sums.chunks_mut(ROWS * tiles_per_claim).enumerate() {
                let column = |tile| job.outputs.min(tile + stream * length);
                // SAFETY: these columns are this stream's part of the tiles that this thread has
                // claimed, and streams do not overlap.
                unsafe {
                    job.store(multiplier.simd(), column(first)..column(end), sums, tiles_per_claim)
                }?;
            }
        }
        Ok(())
    }
}

impl Kernel for (Streams<'_>, Claims<'_>) {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let (streams, claims) = self;
        with_float!(streams.job.weight.dtype(), W => streams.multiply::<S, W>(simd, claims))
    }
}
