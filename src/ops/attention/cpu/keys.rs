//! A block's pass over its keys and values, a tile at a time.
//!
//! For each tile, the block's thread scores the keys against all rows, turns the scores into
//! softmax weights, and adds the weighted values to the rows' sums. A tile may span pages, so both
//! products go through it run by run. Each product prefetches what the next one will read.

use std::ops::Range;

use candle_core::Result;
use half::f16;

use super::operands::Operands;
use super::softmax::{Sums, TILE_KEYS, apply_softcap, ranges_of_ones};
use super::{Attention, Block, Job, ROWS_PER_BLOCK};
use crate::backend::cpu::with_stored;
use crate::layout::{HeldPages, Place};
use crate::simd::products::{Matrix, Prefetch, add_weighted_rows, dot_products};
use crate::simd::{Float, Simd};

/// The most keys in a run. All rows of a block pass over one run before the next, while its keys
/// are in L1.
pub(super) const KEYS_PER_RUN: usize = 32;

/// A block with the scratch memory that its pass over the keys and values needs.
pub(super) struct Keys<'a> {
    pub(super) job: &'a Job<'a>,
    pub(super) block: &'a Block<'a>,
    /// The block's queries as contiguous rows, already multiplied by the query factor.
    pub(super) queries: &'a [f32],
    /// One tile of scores for each row. The softmax turns them into weights in place.
    pub(super) scores: &'a mut [f32],
    /// Room for one run of FP8 keys or values, widened to f16. It is empty for other dtypes.
    pub(super) widened: &'a mut [f16],
}

/// The keys or the values of a block's head.
#[derive(Clone, Copy)]
struct Half<'a, T> {
    /// The layer's storage, starting at this head's first slot in page 0.
    elements: &'a [T],
    pages: HeldPages<'a>,
    page_stride: usize,
    page_size: usize,
    head_dim: usize,
}

impl<'a, T: Float> Half<'a, T> {
    /// Returns the elements and the number of slots of the first run in `slots`. The run ends with
    /// `slots`, with its page, or after [`KEYS_PER_RUN`] keys, whichever comes first.
    #[inline(always)]
    fn run(&self, slots: Range<usize>) -> (&'a [T], usize) {
        if slots.is_empty() {
            return (&self.elements[..0], 0);
        }
        let Place { page, slot } = self.pages.place(self.page_size, slots.start);
        let count = slots.len().min(self.page_size - slot).min(KEYS_PER_RUN);
        (
            &self.elements[page * self.page_stride + slot * self.head_dim..]
                [..count * self.head_dim],
            count,
        )
    }

    /// Cuts `slots` into runs, and calls `visit` with the slots and the elements of each.
    #[inline(always)]
    fn for_each_run(&self, mut slots: Range<usize>, mut visit: impl FnMut(Range<usize>, &'a [T])) {
        while let (rows, count @ 1..) = self.run(slots.clone()) {
            visit(slots.start..slots.start + count, rows);
            slots.start += count;
        }
    }
}

impl Keys<'_> {
    /// Attends to `slots`: each row of `sums` takes in those slots that its token sees.
    pub(super) fn attend<S: Simd>(
        &mut self,
        simd: S,
        slots: Range<usize>,
        sums: &mut Sums<'_>,
    ) -> Result<()> {
        let job = self.job;
        let block = self.block;
        with_stored!(job.layer.dtype(), T => {
            // SAFETY: the only output is newly allocated, so it is not in the layer's storage.
            let storage = unsafe { job.layer.stored::<T>() };
            let halves = job.halves.map(|half| Half {
                elements: &storage[half.offset(Place { page: 0, slot: 0 }, block.kv_head)..],
                pages: job.attention.packing.pages_of(job.attention.group, block.sequence),
                page_stride: half.strides[0],
                page_size: half.dims[2],
                head_dim: job.head_dim,
            });
            for tile_start in (slots.start / TILE_KEYS * TILE_KEYS..slots.end).step_by(TILE_KEYS) {
                let tile_slots = slots.start.max(tile_start)..slots.end.min(tile_start + TILE_KEYS);
                self.attend_to_tile(simd, halves, tile_slots, sums);
            }
            Ok(())
        })
    }

    /// Attends to `slots`, which lie within one tile. Tiles start at multiples of [`TILE_KEYS`].
    fn attend_to_tile<S: Simd, T: Operands>(
        &mut self,
        simd: S,
        [keys, values]: [Half<'_, T>; 2],
        slots: Range<usize>,
        sums: &mut Sums<'_>,
    ) {
        let job = self.job;
        let block = self.block;
        let tile_start = slots.start / TILE_KEYS * TILE_KEYS;
        let Attention { packing, scoring, .. } = job.attention;
        let rows = job.rows(block);
        let queries = Matrix::new(self.queries, [rows, job.head_dim], job.head_dim);
        // The addresses of a distant page are slow to translate. One prefetch for each run of the
        // tile after next takes that off the critical path.
        let later = tile_start + 2 * TILE_KEYS..block.slots.end.min(tile_start + 3 * TILE_KEYS);
        for half in [keys, values] {
            half.for_each_run(later.clone(), |_, rows| simd.prefetch(rows.as_ptr().cast()));
        }
        keys.for_each_run(slots, |run, keys| {
            let keys = T::matrix(simd, keys, [run.len(), job.head_dim], self.widened);
            let scores = (&mut self.scores[run.start - tile_start..], TILE_KEYS);
            dot_products(simd, queries, keys, scores, Prefetch::new(values.run(run).0));
        });
        if let Some(factor) = job.cap_factor {
            apply_softcap(simd, self.scores, factor);
        }

        let mut masks = [0; ROWS_PER_BLOCK];
        let masks = &mut masks[..block.tokens.len()];
        for (mask, token) in masks.iter_mut().zip(block.tokens.clone()) {
            *mask = packing.visible(block.sequence, token, scoring.window(), tile_start);
        }
        // Consecutive tokens with the same mask are processed together, over only the slots that
        // they see. A row must never multiply a value that it does not see, even by zero, because
        // that value may be NaN.
        let mut first_row = 0;
        for same_masks in masks.chunk_by(u64::eq) {
            let rows = first_row..first_row + same_masks.len() * job.heads_per_kv_head;
            let scores = &mut self.scores[rows.start * TILE_KEYS..rows.end * TILE_KEYS];
            let mut sums = sums.rows(rows.clone());
            sums.weigh(simd, scores, same_masks[0]);
            for visible in ranges_of_ones(same_masks[0]) {
                values.for_each_run(
                    tile_start + visible.start..tile_start + visible.end,
                    |run, values| {
                        let values =
                            T::matrix(simd, values, [run.len(), job.head_dim], self.widened);
                        let weights = Matrix::new(
                            &scores[run.start - tile_start..],
                            [rows.len(), run.len()],
                            TILE_KEYS,
                        );
                        let (next, _) = keys.run(run.start + TILE_KEYS..block.slots.end);
                        add_weighted_rows(
                            simd,
                            weights,
                            values,
                            sums.values(),
                            Prefetch::new(next),
                        );
                    },
                );
            }
            first_row = rows.end;
        }
    }
}
