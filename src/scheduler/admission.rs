//! Admission, which decides when a waiting answer may start to run.
//!
//! Room in the cache is counted in blocks. A block is one page of one group of layers.

use candle_core::Result;

use super::answer::Answer;
use super::queues::{Queues, Running};
use crate::kv_cache::{KvCache, SequenceId};

/// What admitted answers will take of the next batch and of the cache.
struct Occupancy {
    /// The number of answers, including followers and those that wait for a prefix.
    answers: usize,
    /// The known tokens that the running answers have yet to feed.
    uncomputed: usize,
    /// The blocks that stay free once all known tokens of the counted answers are in the cache.
    spare_blocks: usize,
}

impl Queues {
    /// Admits waiting answers in their order, while the next batch has tokens to spare and the
    /// cache has room for all known tokens of every running answer.
    ///
    /// An answer is overtaken only while it waits for another to compute its prefix, and it still
    /// counts against the limit on running answers and the cache's room then. So no answer starves,
    /// and a step looks at no more waiting answers than may run.
    pub(super) fn admit(&mut self, cache: &mut KvCache) -> Result<()> {
        let uncomputed = self.running.iter().map(Running::uncomputed).sum();
        let mut occupancy = Occupancy {
            answers: self.running_answers(),
            uncomputed,
            spare_blocks: cache.ledger().free_blocks(),
        };
        if !self.waiting.after(None).is_some_and(|oldest| self.may_fit(oldest, &occupancy)) {
            return Ok(());
        }
        for Running { answer, sequence, .. } in &self.running {
            occupancy.spare_blocks =
                occupancy.spare_blocks.saturating_sub(self.growth(cache, answer, *sequence)?);
        }
        let mut previous = None;
        while let Some(answer) =
            self.waiting.after(previous).filter(|next| self.may_fit(next, &occupancy))
        {
            let id = answer.id;
            let free_blocks = cache.ledger().free_blocks();
            let sequence = self.prefixes.add_sequence(cache, answer.cache_key(), &answer.tokens)?;
            // The answer needs the free saved pages that its prefix has just taken, and room to
            // grow.
            let blocks = free_blocks - cache.ledger().free_blocks()
                + self.growth(cache, answer, sequence)?;
            let awaits_prefix =
                self.is_being_computed(answer, cache.length(sequence)?, cache.page_size());
            // An answer that is alone always fits, in steps that are small enough.
            if blocks > occupancy.spare_blocks && !self.running.is_empty() {
                self.blocked = (!awaits_prefix).then_some((id, blocks));
                return self.prefixes.remove(cache, sequence);
            }
            occupancy.answers += answer.count();
            occupancy.spare_blocks = occupancy.spare_blocks.saturating_sub(blocks);
            if awaits_prefix {
                self.prefixes.remove(cache, sequence)?;
            } else if let Some(answer) = self.waiting.remove(id) {
                occupancy.uncomputed += self.start(cache, answer, sequence)?;
            }
            previous = Some(id);
        }
        Ok(())
    }

    /// Whether the limits allow the answer to run, and a lookup of its prefix is worth making. A
    /// lookup takes time in proportion to the prompt, so an answer that found no room is not tried
    /// again until the blocks that it needed are spare, or nothing else runs.
    fn may_fit(&self, answer: &Answer, occupancy: &Occupancy) -> bool {
        let lacks_room = self
            .blocked
            .is_some_and(|(id, blocks)| id == answer.id && blocks > occupancy.spare_blocks);
        occupancy.uncomputed < self.limits.step_tokens
            && occupancy.answers + answer.count() <= self.limits.running
            && (!lacks_room || self.running.is_empty())
    }

    /// The blocks that an answer needs for its known tokens, beyond those that its sequence holds.
    fn growth(&self, cache: &KvCache, answer: &Answer, sequence: SequenceId) -> Result<usize> {
        let own = cache.ledger().blocks_to_grow(
            sequence,
            answer.tokens.len(),
            self.limits.step_tokens,
        )?;
        // Each follower will write a last page of its own.
        Ok(own + (answer.count() - 1) * cache.ledger().groups())
    }

    /// Whether a running prefill is about to compute the page that follows the `cached` tokens of `answer`.
    /// Waiting for it costs a step, and saves computing and storing the common prefix twice.
    fn is_being_computed(&self, answer: &Answer, cached: usize, page_size: usize) -> bool {
        let end = cached + page_size;
        let computes_it = |other: &Running| {
            let tokens = &other.answer.tokens;
            (other.computed + 1..=other.answer.goal()).contains(&end)
                && other.uncomputed() > 1
                && other.answer.cache_key() == answer.cache_key()
                // Prompts that differ are likeliest to do so in the new page, so that is compared first.
                && tokens[cached..end] == answer.tokens[cached..end]
                && tokens[..cached] == answer.tokens[..cached]
        };
        end < answer.tokens.len() && self.running.iter().any(computes_it)
    }

    /// Lets the answer run on the sequence. Returns how many tokens it and its followers have to
    /// feed.
    fn start(
        &mut self,
        cache: &mut KvCache,
        mut answer: Box<Answer>,
        sequence: SequenceId,
    ) -> Result<usize> {
        let computed = cache.length(sequence)?;
        if answer.cached_tokens.is_none() {
            answer.cached_tokens = Some(computed);
            self.totals.admitted += 1;
            self.totals.prompt_tokens += answer.tokens.len() as u64;
            self.totals.prefix_hits += u64::from(computed > 0);
            self.totals.cached_tokens += computed as u64;
        }
        self.blocked.take_if(|(id, _)| *id == answer.id);
        let at = self.running.partition_point(|running| running.answer.id < answer.id);
        let others = self.running.len();
        self.running.insert(
            at,
            Running { answer, sequence, computed, next_page_end: computed + cache.page_size() },
        );
        self.fork_followers(cache, at)?;
        let started = self.running.len() - others;
        Ok(self.running[at..][..started].iter().map(Running::uncomputed).sum())
    }
}
