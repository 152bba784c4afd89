//! What follows a committed batch: new tokens, rejected drafts, pages to learn and answers that end.

use candle_core::Result;

use super::Output;
use super::plan::Share;
use super::queues::Queues;
use crate::kv_cache::{Draft, KvCache};
use crate::sampler::Verdict;

/// An answer whose sequence ends with drafts, and the indices of those that stay.
struct Verified {
    /// Its place among the running answers.
    at: usize,
    drafted: usize,
    accepted: Vec<usize>,
}

impl Queues {
    /// Records a committed batch. There is a verdict for each share that draws.
    pub(super) fn advance(
        &mut self,
        cache: &mut KvCache,
        shares: &[Share<'_>],
        verdicts: Vec<Result<Verdict>>,
    ) -> Result<Vec<Output>> {
        self.running.iter_mut().zip(shares).for_each(|(running, share)| running.fed += share.known);
        let mut outputs = Vec::with_capacity(verdicts.len());
        let mut verified = Vec::new();
        let mut ended = Vec::new();
        let drawing = shares.iter().enumerate().filter(|(_, share)| share.proposal.is_some());
        for ((at, share), verdict) in drawing.zip(verdicts) {
            let (output, accepted) = self.running[at].answer.record(verdict);
            self.totals.new_tokens += output.samples.len() as u64;
            if let drafted @ 1.. = share.drafts() {
                self.totals.fed_drafts += drafted as u64;
                self.totals.accepted_drafts += accepted.len() as u64;
                verified.push(Verified { at, drafted, accepted });
            }
            if output.finish.is_some() {
                ended.push((at, outputs.len()));
            }
            outputs.push(output);
        }
        if !verified.is_empty() {
            self.drop_rejected_drafts(cache, &verified)?;
        }
        self.learn_full_pages(cache)?;
        ended.iter().rev().for_each(|&(at, _)| _ = self.stop(cache, at));
        for (_, output) in ended {
            let request = outputs[output].answer.request;
            let is_followed =
                outputs.get(output + 1).is_some_and(|next| next.answer.request == request);
            outputs[output].ends_request = !is_followed && !self.holds(request);
        }
        Ok(outputs)
    }

    fn drop_rejected_drafts(&mut self, cache: &mut KvCache, verified: &[Verified]) -> Result<()> {
        let drafts = verified.iter().map(|Verified { at, drafted, accepted }| {
            let running = &self.running[*at];
            (running.sequence, Draft { length: running.fed + drafted, drafted: *drafted, accepted })
        });
        // If the device fails here, the tokens that were drawn must still reach the caller. The accepted ones are
        // then fed again, and that pass reports the device.
        let is_compacted = cache.keep_accepted(&Vec::from_iter(drafts)).is_ok();
        for Verified { at, accepted, .. } in verified {
            let running = &mut self.running[*at];
            match is_compacted {
                true => running.fed += accepted.len(),
                false => cache.truncate(running.sequence, running.fed)?,
            }
        }
        Ok(())
    }

    fn learn_full_pages(&mut self, cache: &mut KvCache) -> Result<()> {
        for running in
            self.running.iter_mut().filter(|running| running.fed >= running.next_page_end)
        {
            self.prefixes.learn(cache, running.sequence, &running.answer.tokens)?;
            running.next_page_end = (running.fed + 1).next_multiple_of(cache.page_size());
        }
        Ok(())
    }
}
