//! Divides the next batch's tokens and the cache's pages among the running answers.
//!
//! Every running answer gets one token, so no decode waits for a prompt. The rest of the budget goes to prefills,
//! oldest first, and what those leave goes to drafts.

use candle_core::{Error, Result};

use super::AnswerId;
use super::queues::Queues;
use crate::kv_cache::KvCache;
use crate::sampler::Proposal;

/// A running answer's part of a batch.
pub(super) struct Portion<'a> {
    /// How many known tokens the answer feeds, which is 1 or more. Known tokens are those of the
    /// prompt and those already drawn, as opposed to drafts.
    pub(super) known: usize,
    /// The answer's drafts, of which there may be none. This is `None` if the answer draws no token
    /// in this batch.
    pub(super) proposal: Option<Proposal<'a>>,
}

impl Portion<'_> {
    pub(super) fn drafts(&self) -> usize {
        self.proposal.as_ref().map_or(0, |proposal| proposal.fed_parents().len())
    }

    pub(super) fn tokens(&self) -> usize {
        self.known + self.drafts()
    }
}

impl Queues {
    /// Admits and preempts answers, and returns a portion for each one that then runs. Together the
    /// portions fit the cache.
    pub(super) fn plan<'a>(
        &mut self,
        cache: &mut KvCache,
        drafts: Vec<(AnswerId, Proposal<'a>)>,
    ) -> Result<Vec<Portion<'a>>> {
        for at in (0..self.running.len()).rev() {
            self.fork_followers(cache, at)?;
        }
        self.admit(cache)?;
        let mut portions = self.make_room(cache)?;
        if !drafts.is_empty() {
            self.add_drafts(cache, &mut portions, drafts)?;
        }
        Ok(portions)
    }

    /// Preempts the youngest answers until the others' portions fit.
    fn make_room(&mut self, cache: &mut KvCache) -> Result<Vec<Portion<'static>>> {
        let mut budget = self.limits.step_tokens;
        loop {
            let portions = self.divide(budget);
            if surely_fit(cache, &portions) || self.fit(cache, &portions)? {
                return Ok(portions);
            }
            match (self.running.len(), portions[0].known) {
                (2.., _) => self.preempt(cache),
                // One answer is left. A window frees pages only between steps, so its prompt may
                // fit only in smaller steps.
                (_, known @ 2..) => budget = known / 2,
                _ => {
                    return Err(Error::msg(
                        "Scheduler: one token of one answer does not fit the cache",
                    ));
                }
            }
        }
    }

    /// Divides `budget` tokens among the running answers: one for each, and the rest to the oldest
    /// first. `budget` must be at least the number of running answers.
    fn divide(&self, budget: usize) -> Vec<Portion<'static>> {
        let mut spare = budget - self.running.len();
        let portions = self.running.iter().map(|running| {
            let known = running.unfed().min(1 + spare);
            spare -= known - 1;
            let draws = running.fed + known == running.answer.tokens.len();
            Portion { known, proposal: draws.then(|| Proposal::undrafted(None)) }
        });
        portions.collect()
    }

    /// Adds to the portions as many of the offered drafts as fit without preempting an answer.
    fn add_drafts<'a>(
        &self,
        cache: &KvCache,
        portions: &mut [Portion<'a>],
        drafts: Vec<(AnswerId, Proposal<'a>)>,
    ) -> Result<()> {
        for (id, mut offered) in drafts {
            if let Some(at) = self.position(id)
                && let Some(proposal) = &mut portions[at].proposal
            {
                // A verdict has one token more than its accepted drafts, and must not carry the
                // answer past its maximum length.
                let max_depth = self.running[at].answer.remaining() - 1;
                offered.feed_at_most(drafts_within_depth(offered.fed_parents(), max_depth));
                *proposal = offered;
            }
        }
        let mut spare =
            self.limits.step_tokens - portions.iter().map(|portion| portion.known).sum::<usize>();
        for proposal in portions.iter_mut().filter_map(|portion| portion.proposal.as_mut()) {
            proposal.feed_at_most(spare);
            spare -= proposal.fed_parents().len();
        }
        // The largest number of drafts is halved until the step fits the cache.
        while let Some(max_drafts @ 1..) = portions.iter().map(Portion::drafts).max()
            && !self.fit(cache, portions)?
        {
            let proposals = portions.iter_mut().filter_map(|portion| portion.proposal.as_mut());
            proposals.for_each(|proposal| proposal.feed_at_most(max_drafts / 2));
        }
        Ok(())
    }

    /// Whether the cache has room for a step of these portions.
    fn fit(&self, cache: &KvCache, portions: &[Portion<'_>]) -> Result<bool> {
        let new_tokens = self.running.iter().zip(portions);
        cache.fits(&Vec::from_iter(
            new_tokens.map(|(running, portion)| (running.sequence, portion.tokens())),
        ))
    }
}

/// A quick, conservative test for portions without drafts, which spares most steps the exact one. A
/// portion's first token takes at most one page, new or copied, and each further `page_size` tokens
/// take at most one more.
fn surely_fit(cache: &KvCache, portions: &[Portion<'_>]) -> bool {
    let page_size = cache.page_size();
    let pages = portions.iter().map(|portion| 1 + (portion.known - 1).div_ceil(page_size));
    pages.sum::<usize>() <= cache.free_tokens() / page_size
}

/// How many drafts come before the first one that lies more than `max_depth` below the root.
fn drafts_within_depth(parents: &[Option<usize>], max_depth: usize) -> usize {
    let mut depths = Vec::new();
    for parent in parents {
        let depth = 1 + parent.map_or(0, |parent| depths[parent]);
        if depth > max_depth {
            break;
        }
        depths.push(depth);
    }
    depths.len()
}
