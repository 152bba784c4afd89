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
pub(super) struct Share<'a> {
    /// How many of its known tokens it feeds: 1 or more.
    pub(super) known: usize,
    /// Its drafts, if any. This is `None` for an answer that draws no token in this batch.
    pub(super) proposal: Option<Proposal<'a>>,
}

impl Share<'_> {
    pub(super) fn drafts(&self) -> usize {
        self.proposal.as_ref().map_or(0, |proposal| proposal.fed_parents().len())
    }

    pub(super) fn tokens(&self) -> usize {
        self.known + self.drafts()
    }
}

impl Queues {
    /// Admits and preempts, and returns a share for each running answer. Together they fit the cache.
    pub(super) fn plan<'a>(
        &mut self,
        cache: &mut KvCache,
        drafts: Vec<(AnswerId, Proposal<'a>)>,
    ) -> Result<Vec<Share<'a>>> {
        for at in (0..self.running.len()).rev() {
            self.fork_followers(cache, at)?;
        }
        self.admit(cache)?;
        let mut shares = self.make_room(cache)?;
        if !drafts.is_empty() {
            self.add_drafts(cache, &mut shares, drafts)?;
        }
        Ok(shares)
    }

    /// Preempts the youngest answers until the others' shares fit.
    fn make_room(&mut self, cache: &mut KvCache) -> Result<Vec<Share<'static>>> {
        let mut budget = self.limits.step_tokens;
        loop {
            let shares = self.divide(budget);
            if surely_fit(cache, &shares) || self.fit(cache, &shares)? {
                return Ok(shares);
            }
            match (self.running.len(), shares[0].known) {
                (2.., _) => self.preempt(cache),
                // A window frees pages only between steps, so a prompt may fit only in smaller ones.
                (_, known @ 2..) => budget = known / 2,
                _ => {
                    return Err(Error::msg(
                        "Scheduler: one token of one answer does not fit the cache",
                    ));
                }
            }
        }
    }

    /// `budget` is at least the number of running answers.
    fn divide(&self, budget: usize) -> Vec<Share<'static>> {
        let mut spare = budget - self.running.len();
        let shares = self.running.iter().map(|running| {
            let known = running.unfed().min(1 + spare);
            spare -= known - 1;
            let draws = running.fed + known == running.answer.tokens.len();
            Share { known, proposal: draws.then(|| Proposal::undrafted(None)) }
        });
        shares.collect()
    }

    /// Gives the shares as many of their drafts as need no preemption.
    fn add_drafts<'a>(
        &self,
        cache: &KvCache,
        shares: &mut [Share<'a>],
        drafts: Vec<(AnswerId, Proposal<'a>)>,
    ) -> Result<()> {
        for (id, mut offered) in drafts {
            if let Some(at) = self.position(id)
                && let Some(proposal) = &mut shares[at].proposal
            {
                // A verdict has one token more than its accepted drafts.
                let max_depth = self.running[at].answer.remaining() - 1;
                offered.feed_at_most(drafts_within_depth(offered.fed_parents(), max_depth));
                *proposal = offered;
            }
        }
        let mut spare =
            self.limits.step_tokens - shares.iter().map(|share| share.known).sum::<usize>();
        for proposal in shares.iter_mut().filter_map(|share| share.proposal.as_mut()) {
            proposal.feed_at_most(spare);
            spare -= proposal.fed_parents().len();
        }
        while let Some(most @ 1..) = shares.iter().map(Share::drafts).max()
            && !self.fit(cache, shares)?
        {
            let proposals = shares.iter_mut().filter_map(|share| share.proposal.as_mut());
            proposals.for_each(|proposal| proposal.feed_at_most(most / 2));
        }
        Ok(())
    }

    fn fit(&self, cache: &KvCache, shares: &[Share<'_>]) -> Result<bool> {
        let new_tokens = self.running.iter().zip(shares);
        cache.fits(&Vec::from_iter(
            new_tokens.map(|(running, share)| (running.sequence, share.tokens())),
        ))
    }
}

/// A quick test for shares without drafts, which spares most steps the exact one. The first token of a share takes
/// at most one page, new or copied, and so does each further page of tokens.
fn surely_fit(cache: &KvCache, shares: &[Share<'_>]) -> bool {
    let page_size = cache.page_size();
    let pages = shares.iter().map(|share| 1 + (share.known - 1).div_ceil(page_size));
    pages.sum::<usize>() <= cache.free_tokens() / page_size
}

/// How many of the first drafts lie at most `max_depth` below the root.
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
