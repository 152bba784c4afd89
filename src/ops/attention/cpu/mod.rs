//! Attention on the CPU, with an online softmax and split-KV.
//!
//! A *block* is a few tokens of one sequence, with the query heads of one key head. It has a row
//! for each of those tokens and heads, and is normally one thread's task. `keys` walks a block's
//! keys and values a tile at a time, and `softmax` keeps its running sums.
//!
//! A block that would hold up the other threads is *spread* (see `spreading`): each of its splits
//! becomes a task that leaves *partial* sums, and a later task merges them. Every block, spread or
//! not, cuts its keys into splits at the same slots and merges them in order, so spreading does not
//! change the result's bits.

mod keys;
mod operands;
mod softmax;
mod spreading;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use candle_core::{DType, Result, WithDType};

use self::keys::{KEYS_PER_RUN, Keys};
use self::softmax::{Sums, TILE_KEYS};
use self::spreading::{Cost, Wave};
use super::Attention;
use crate::backend::cpu::{Input, NewOutput, Scratch, distribute, threads_for, with_float};
use crate::layout::Heads;
use crate::ops::packing::PackedSequence;
use crate::simd::dispatch::{InstructionSet, Kernel};
use crate::simd::e4m3::E4m3;
use crate::simd::row::RowMut;
use crate::simd::{Float, Simd};

const KEYS_PER_SPLIT: usize = 8 * TILE_KEYS;
/// The number of rows that a block aims for. It is enough to repay loading a tile of keys, and few
/// enough for the queries and sums to stay in the CPU's cache.
const ROWS_PER_BLOCK: usize = 48;

pub(super) fn run(
    attention: &Attention<'_>,
    out: &NewOutput<'_>,
    q: &Input<'_>,
    layer: &Input<'_>,
    sinks: Option<&Input<'_>>,
) -> Result<()> {
    let halves = Heads::halves(layer.layout());
    let [_, kv_heads, _, head_dim] = halves[0].dims;
    let heads = q.layout().dims()[1];
    assert_eq!(halves[0].strides[2..], [head_dim, 1]);
    // Widening an FP8 element gives its value divided by `UNIT`, which the scales make up for.
    let unit = if layer.dtype() == DType::F8E4M3 { E4m3::UNIT } else { 1.0 };
    let [key_scale, value_scale] = attention.scales.both().map(|scale| scale * unit);
    let (query_factor, cap_factor) = attention.scoring.factors(head_dim, key_scale);
    let job = Job {
        attention,
        out,
        q,
        layer,
        sinks,
        halves,
        heads,
        heads_per_kv_head: heads / kv_heads,
        head_dim,
        query_factor,
        cap_factor,
        value_scale,
    };

    let blocks = job.blocks();
    let cost = |block| {
        let partials = (Block::splits(block).len() > 1).then(|| job.all_partials_len(block));
        Cost { work: job.work(block), partials }
    };
    let costs: Vec<_> = blocks.iter().map(cost).collect();
    let work = costs.iter().map(|cost| cost.work).fold(0, usize::saturating_add);
    let waves = spreading::waves(&costs, threads_for(work));
    let max_partials = waves.iter().map(|wave| wave.partials).max().unwrap_or(0);
    let mut partials = Scratch::new("attention", max_partials)?;
    waves.iter().try_for_each(|wave| job.run_wave(&blocks, wave, &mut partials, work))
}

/// A few tokens of one sequence, with the query heads of one key head.
struct Block<'a> {
    sequence: &'a PackedSequence,
    tokens: Range<usize>,
    kv_head: usize,
    /// The slots from the first that any of the tokens sees to the last.
    slots: Range<usize>,
}

impl Block<'_> {
    /// The indices of the splits that the block's slots touch.
    fn splits(&self) -> Range<usize> {
        self.slots.start / KEYS_PER_SPLIT..self.slots.end.div_ceil(KEYS_PER_SPLIT)
    }

    /// The block's slots that lie in `split`.
    fn slots_of(&self, split: usize) -> Range<usize> {
        self.slots.start.max(split * KEYS_PER_SPLIT)
            ..self.slots.end.min((split + 1) * KEYS_PER_SPLIT)
    }
}

enum Task<'a> {
    /// Attends to all of a block's splits, and stores its results.
    Whole(&'a Block<'a>),
    /// Attends to the split with this index, and leaves its partial sums in the slice.
    Split(&'a Block<'a>, usize, &'a mut [f32]),
    /// Merges the partial sums of all of a block's splits, and stores its results.
    Merge(&'a Block<'a>, &'a mut [f32]),
}

/// What all tasks of one call have in common.
struct Job<'a> {
    attention: &'a Attention<'a>,
    out: &'a NewOutput<'a>,
    q: &'a Input<'a>,
    layer: &'a Input<'a>,
    sinks: Option<&'a Input<'a>>,
    /// The layouts of the layer's keys and of its values.
    halves: [Heads; 2],
    /// The number of query heads.
    heads: usize,
    /// The number of query heads that attend to each key head.
    heads_per_kv_head: usize,
    head_dim: usize,
    /// The factors that turn a dot product into a score. `Scoring::factors` defines them.
    query_factor: f32,
    cap_factor: Option<f32>,
    /// The factor by which a stored value is multiplied, once it has been widened.
    value_scale: f32,
}

impl<'a> Job<'a> {
    /// Cuts the step into blocks. The blocks of one key head are adjacent, which keeps its keys in
    /// the CPU's cache. Among them, those of later tokens come first, because they cost the most.
    fn blocks(&self) -> Vec<Block<'a>> {
        let Attention { packing, scoring, .. } = self.attention;
        let mut blocks = Vec::new();
        let max_tokens = (ROWS_PER_BLOCK / self.heads_per_kv_head).max(1);
        for sequence in &packing.sequences {
            for kv_head in 0..self.heads / self.heads_per_kv_head {
                for first in sequence.tokens.clone().step_by(max_tokens).rev() {
                    let tokens = first..sequence.tokens.end.min(first + max_tokens);
                    let starts =
                        tokens.clone().map(|token| packing.window_start(token, scoring.window()));
                    let slots = starts.fold(usize::MAX, usize::min)..sequence.slot(tokens.end);
                    blocks.push(Block { sequence, tokens, kv_head, slots });
                }
            }
        }
        blocks
    }

    fn rows(&self, block: &Block<'_>) -> usize {
        block.tokens.len() * self.heads_per_kv_head
    }

    /// Estimates the cost of a block, as a number of bytes to copy. Beside reading a key and a
    /// value, each row's products with them take about as long as copying 2 bytes per element.
    fn work(&self, block: &Block<'_>) -> usize {
        let per_element = 2 * (self.layer.dtype().size_in_bytes() + self.rows(block));
        block.slots.len().saturating_mul(self.head_dim * per_element)
    }

    /// The number of floats that hold the partial sums of one of a block's splits.
    fn partial_len(&self, block: &Block<'_>) -> usize {
        self.rows(block) * Sums::stride(self.head_dim)
    }

    fn all_partials_len(&self, block: &Block<'_>) -> usize {
        block.splits().len() * self.partial_len(block)
    }

    /// Runs a wave's whole blocks and splits in parallel, and then the merges of its spread blocks.
    /// `work` is the cost of the whole call, not only of this wave.
    fn run_wave(
        &self,
        blocks: &[Block<'_>],
        wave: &Wave,
        partials: &mut [f32],
        work: usize,
    ) -> Result<()> {
        let spread = || wave.spread.iter().map(|&index| &blocks[index]);
        let mut tasks: Vec<_> =
            wave.whole.iter().map(|&index| Task::Whole(&blocks[index])).collect();
        let mut unclaimed = &mut *partials;
        for block in spread() {
            for split in block.splits() {
                let partial;
                (partial, unclaimed) = unclaimed.split_at_mut(self.partial_len(block));
                tasks.push(Task::Split(block, split, partial));
            }
        }
        self.run_all(tasks, work)?;

        let mut unclaimed = &mut partials[..wave.partials];
        let merge_work = size_of_val(unclaimed);
        let merges = spread().map(|block| {
            let partials;
            (partials, unclaimed) =
                std::mem::take(&mut unclaimed).split_at_mut(self.all_partials_len(block));
            Task::Merge(block, partials)
        });
        self.run_all(merges.collect(), merge_work)
    }

    fn run_all(&self, tasks: Vec<Task<'_>>, work: usize) -> Result<()> {
        let set = InstructionSet::active();
        distribute(tasks.into_iter(), work, |task| set.run((self, task)))
    }

    /// The index of each of a block's rows, among those of the queries and of the output.
    fn row_indices(&self, block: &Block<'_>) -> impl Iterator<Item = usize> {
        let firsts = block
            .tokens
            .clone()
            .map(|token| token * self.heads + block.kv_head * self.heads_per_kv_head);
        firsts.flat_map(|first| first..first + self.heads_per_kv_head)
    }

    /// Writes the block's queries to `to` as contiguous f32 rows, multiplied by `query_factor`.
    fn load_queries<S: Simd, Q: Float + WithDType>(
        &self,
        simd: S,
        block: &Block<'_>,
        to: &mut [f32],
    ) {
        // SAFETY: the only output is newly allocated, so it overlaps no input.
        let queries = unsafe { self.q.rows::<Q>() };
        for (index, to) in self.row_indices(block).zip(to.chunks_mut(self.head_dim)) {
            simd.vectorize(
                #[inline(always)]
                || {
                    RowMut::new(to).map_from(
                        simd,
                        queries.get(index),
                        #[inline(always)]
                        |query| simd.mul(query, simd.splat(self.query_factor)),
                    )
                },
            );
        }
    }

    /// Loads the block's queries into scratch memory, and calls `then` with the `Keys` that uses
    /// it.
    ///
    /// ```text
    /// scratch: [ one FP8 run as f16 | scores: rows x TILE_KEYS | queries: rows x head_dim ]
    /// ```
    fn with_keys<S: Simd>(
        &self,
        simd: S,
        block: &Block<'_>,
        then: impl FnOnce(&mut Keys<'_>) -> Result<()>,
    ) -> Result<()> {
        // The length counts floats, each of which holds two f16 elements.
        let widened_len =
            if self.layer.dtype() == DType::F8E4M3 { KEYS_PER_RUN / 2 * self.head_dim } else { 0 };
        let mut scratch = Scratch::new(
            "attention",
            widened_len + self.rows(block) * (TILE_KEYS + self.head_dim),
        )?;
        let (widened, scratch) = scratch.split_at_mut(widened_len);
        let widened = bytemuck::cast_slice_mut(widened);
        let (scores, queries) = scratch.split_at_mut(self.rows(block) * TILE_KEYS);
        with_float!(self.q.dtype(), Q => {
            self.load_queries::<S, Q>(simd, block, queries);
            Ok(())
        })?;
        then(&mut Keys { job: self, block, queries, scores, widened })
    }

    /// Returns a head's sink as a score in base 2. Without sinks it is `-inf`, which weighs
    /// nothing.
    fn sink(&self, head: usize) -> Result<f32> {
        let Some(sinks) = self.sinks else { return Ok(f32::NEG_INFINITY) };
        // SAFETY: the only output is newly allocated, so it overlaps no input.
        with_float!(sinks.dtype(), T => Ok(unsafe { sinks.row::<T>(0) }.get(head) * LOG2_E))
    }

    /// Turns the block's finished sums into its rows of the output.
    fn store_results<S: Simd>(&self, simd: S, block: &Block<'_>, sums: &Sums<'_>) -> Result<()> {
        with_float!(self.out.dtype(), Q => {
            for (row, index) in self.row_indices(block).enumerate() {
                // SAFETY: the output is newly allocated, so no input is in its storage. Blocks have
                // no row in common, and only one task stores each block.
                let out = unsafe { self.out.elements::<Q>(index * self.head_dim, self.head_dim) };
                sums.store_average(simd, row, self.sink(index % self.heads)?, self.value_scale, out);
            }
            Ok(())
        })
    }

    /// Computes a block on one thread. It still sums each split apart and merges them in order, so
    /// that its bits are those of a spread block.
    fn whole_block<S: Simd>(&self, simd: S, block: &Block<'_>) -> Result<()> {
        let len = self.partial_len(block);
        let mut scratch = Scratch::new("attention", 2 * len)?;
        let (all, latest) = scratch.split_at_mut(len);
        let mut all = Sums::empty(all, self.head_dim);
        self.with_keys(simd, block, |keys| {
            keys.attend(simd, block.slots_of(block.splits().start), &mut all)?;
            block.splits().skip(1).try_for_each(|split| {
                let mut latest = Sums::empty(latest, self.head_dim);
                keys.attend(simd, block.slots_of(split), &mut latest)?;
                all.merge(simd, &latest);
                Ok(())
            })
        })?;
        self.store_results(simd, block, &all)
    }
}

impl Kernel for (&Job<'_>, Task<'_>) {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        let (job, task) = self;
        match task {
            Task::Whole(block) => job.whole_block(simd, block),
            Task::Split(block, split, partial) => {
                let mut sums = Sums::empty(partial, job.head_dim);
                job.with_keys(simd, block, |keys| {
                    keys.attend(simd, block.slots_of(split), &mut sums)
                })
            }
            Task::Merge(block, partials) => {
                let len = partials.len() / block.splits().len();
                let (all, later) = partials.split_at_mut(len);
                let mut all = Sums::new(all, job.head_dim);
                later
                    .chunks_mut(len)
                    .for_each(|split| all.merge(simd, &Sums::new(split, job.head_dim)));
                job.store_results(simd, block, &all)
            }
        }
    }
}
