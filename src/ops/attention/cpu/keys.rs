//! A block's pass over its keys and values, a tile at a time.

use std::ops::Range;

use candle_core::Result;
use half::f16;

use super::operands::Operands;
use super::softmax::{Sums, TILE_KEYS, cap, runs_of_ones};
use super::{Attention, Block, Job, ROWS_PER_BLOCK};
use crate::backend::cpu::with_stored;
use crate::layout::{HeldPages, Place};
use crate::simd::products::{Ahead, Matrix, add_weighted_rows, dot_products};
use crate::simd::{Float, Simd};

/// Every row of a block passes over this many keys before the next, while they are in the first cache.
pub(super) const KEYS_PER_RUN: usize = 32;

pub(super) struct Keys<'a> {
    pub(super) job: &'a Job<'a>,
    pub(super) block: &'a Block<'a>,
    /// Scaled, and without gaps.
    pub(super) queries: &'a [f32],
    /// A tile for each row.
    pub(super) scores: &'a mut [f32],
    /// Room for one run of FP8 keys or values.
    pub(super) widened: &'a mut [f16],
}

/// The keys or the values of a block's head.
#[derive(Clone, Copy)]
struct Half<'a, T> {
    /// From this head's rows in page 0 on.
    elements: &'a [T],
    pages: HeldPages<'a>,
    page_stride: usize,
    page_size: usize,
    head_dim: usize,
}

impl<'a, T: Float> Half<'a, T> {
    /// The rows of the first of `slots`, and of as many more as make one run.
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

    /// Calls `visit` with each run's slots and rows.
    #[inline(always)]
    fn for_each_run(&self, mut slots: Range<usize>, mut visit: impl FnMut(Range<usize>, &'a [T])) {
        while let (rows, count @ 1..) = self.run(slots.clone()) {
            visit(slots.start..slots.start + count, rows);
            slots.start += count;
        }
    }
}

impl Keys<'_> {
    /// Adds to each row of `sums` those of `slots` that it sees.
    pub(super) fn attend<S: Simd>(
        &mut self,
        simd: S,
        slots: Range<usize>,
        sums: &mut Sums<'_>,
    ) -> Result<()> {
        let (job, block) = (self.job, self.block);
        with_stored!(job.layer.dtype(), T => {
            // SAFETY: the output is new.
            let storage = unsafe { job.layer.stored::<T>() };
            let halves = job.halves.map(|half| Half {
                elements: &storage[half.offset(Place { page: 0, slot: 0 }, block.kv_head)..],
                pages: job.attention.packing.pages_of(job.attention.group, block.sequence),
                page_stride: half.strides[0],
                page_size: half.dims[2],
                head_dim: job.head_dim,
            });
            for tile in (slots.start / TILE_KEYS * TILE_KEYS..slots.end).step_by(TILE_KEYS) {
                self.attend_to_tile(simd, halves, slots.start.max(tile)..slots.end.min(tile + TILE_KEYS), sums);
            }
            Ok(())
        })
    }

    fn attend_to_tile<S: Simd, T: Operands>(
        &mut self,
        simd: S,
        [keys, values]: [Half<'_, T>; 2],
        slots: Range<usize>,
        sums: &mut Sums<'_>,
    ) {
        let (job, block, tile) = (self.job, self.block, slots.start / TILE_KEYS * TILE_KEYS);
        let (Attention { packing, scoring, .. }, rows) = (job.attention, job.rows(block));
        let queries = Matrix::new(self.queries, [rows, job.head_dim], job.head_dim);
        // The addresses of a distant page are slow to translate. One early fetch takes that off the path.
        let later = tile + 2 * TILE_KEYS..block.slots.end.min(tile + 3 * TILE_KEYS);
        for half in [keys, values] {
            half.for_each_run(later.clone(), |_, rows| simd.prefetch(rows.as_ptr().cast()));
        }
        keys.for_each_run(slots, |run, keys| {
            let keys = T::matrix(simd, keys, [run.len(), job.head_dim], self.widened);
            let scores = (&mut self.scores[run.start - tile..], TILE_KEYS);
            dot_products(simd, queries, keys, scores, Ahead::new(values.run(run).0));
        });
        if let Some(factor) = job.cap_factor {
            cap(simd, self.scores, factor);
        }

        let mut masks = [0; ROWS_PER_BLOCK];
        let masks = &mut masks[..block.tokens.len()];
        for (mask, token) in masks.iter_mut().zip(block.tokens.clone()) {
            *mask = packing.visible(block.sequence, token, scoring.window(), tile);
        }
        // Rows never multiply a value that they do not see, even by zero: it may be NaN.
        let mut first_row = 0;
        for alike in masks.chunk_by(u64::eq) {
            let rows = first_row..first_row + alike.len() * job.group;
            let scores = &mut self.scores[rows.start * TILE_KEYS..rows.end * TILE_KEYS];
            let mut sums = sums.rows(rows.clone());
            sums.weigh(simd, scores, alike[0]);
            for visible in runs_of_ones(alike[0]) {
                values.for_each_run(tile + visible.start..tile + visible.end, |run, values| {
                    let values = T::matrix(simd, values, [run.len(), job.head_dim], self.widened);
                    let weights = Matrix::new(
                        &scores[run.start - tile..],
                        [rows.len(), run.len()],
                        TILE_KEYS,
                    );
                    let (next, _) = keys.run(run.start + TILE_KEYS..block.slots.end);
                    add_weighted_rows(simd, weights, values, sums.values(), Ahead::new(next));
                });
            }
            first_row = rows.end;
        }
    }
}
