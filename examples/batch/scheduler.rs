//! Continuous batching: each step decodes every running request, and spends what is left of its tokens
//! on prefill.
//!
//! Requests are served in the order of arrival. When the cache is full, the youngest gives up its
//! pages and is recomputed later, so the oldest always makes progress.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use candle_decode::graph::GraphRunner;
use candle_decode::kv_cache::{KvCache, SequenceId};
use candle_decode::sampler::{Sample, Sampler};

/// It fits the cache when it is alone, and asks for one token or more.
pub struct Request<Tag> {
    /// Whatever the caller knows it by.
    pub tag: Tag,
    /// The prompt, and then the answer so far.
    tokens: Vec<u32>,
    /// Without the end token.
    pub answer: Vec<Sample>,
    max_tokens: usize,
    sampler: Sampler,
}

impl<Tag> Request<Tag> {
    pub fn new(tag: Tag, prompt: Vec<u32>, max_tokens: usize, sampler: Sampler) -> Self {
        Self { tag, tokens: prompt, answer: Vec::new(), max_tokens, sampler }
    }

    /// The most that it can come to hold. Its last token is never fed back.
    pub fn cache_tokens(&self) -> usize {
        self.tokens.len() - self.answer.len() + self.max_tokens - 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// At an end token.
    Stop,
    Length,
}

/// A request that has ended, and why.
pub type Finished<Tag> = (Request<Tag>, Result<FinishReason>);

#[derive(Default)]
pub struct Totals {
    pub steps: usize,
    /// The steps that a CUDA graph served.
    pub replayed_steps: usize,
    pub fed_tokens: usize,
    pub new_tokens: usize,
    pub preemptions: usize,
}

pub struct Scheduler<'a, Tag> {
    /// It gives a row of logits for each sequence of a step.
    model: GraphRunner<'a>,
    step_tokens: usize,
    cache: KvCache,
    end_tokens: &'a [u32],
    /// Oldest first, and older than all that wait.
    running: Vec<(SequenceId, Request<Tag>)>,
    waiting: VecDeque<Request<Tag>>,
    pub totals: Totals,
}

impl<'a, Tag> Scheduler<'a, Tag> {
    pub fn new(
        model: GraphRunner<'a>,
        step_tokens: usize,
        cache: KvCache,
        end_tokens: &'a [u32],
    ) -> Self {
        Self {
            model,
            step_tokens,
            cache,
            end_tokens,
            running: Vec::new(),
            waiting: VecDeque::new(),
            totals: Totals::default(),
        }
    }

    pub fn submit(&mut self, request: Request<Tag>) {
        self.waiting.push_back(request);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Runs one forward pass, and returns the requests that it ended.
    pub fn step(&mut self) -> Result<Vec<Finished<Tag>>> {
        let mut budget = self.step_tokens;
        let (mut shares, mut tokens, mut sampled) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (id, unfed)) in self.make_room()?.into_iter().enumerate() {
            // Only the youngest can still be prefilling, so no decode waits behind a long prompt.
            let new = unfed.min(budget.max(1));
            let known = &self.running[index].1.tokens;
            tokens.extend(&known[known.len() - unfed..][..new]);
            shares.push((id, new));
            budget = budget.saturating_sub(new);
            sampled.push(new == unfed);
        }
        let mut step = self.cache.begin_step(&shares)?;
        // The row of a prompt that is not yet whole can only be the last.
        let whole = sampled.iter().filter(|&&sampled| sampled).count();
        let logits = self.model.forward(&tokens, &mut step)?.narrow(0, 0, whole)?;
        step.commit()?;
        self.totals.steps += 1;
        self.totals.replayed_steps = self.model.replayed_passes();
        self.totals.fed_tokens += tokens.len();

        let samplers = self.running.iter_mut().zip(&sampled).filter(|(_, sampled)| **sampled);
        let samplers = samplers.map(|((_, request), _)| &mut request.sampler);
        let mut samples = Sampler::sample_batch(samplers, &logits)?.into_iter();
        let mut finished = Vec::new();
        for ((id, mut request), sampled) in
            std::mem::take(&mut self.running).into_iter().zip(sampled)
        {
            let sample = if sampled { samples.next() } else { None };
            match sample.and_then(|sample| self.record(&mut request, sample).transpose()) {
                Some(outcome) => {
                    self.cache.remove(id)?;
                    finished.push((request, outcome));
                }
                None => self.running.push((id, request)),
            }
        }
        Ok(finished)
    }

    /// Preempts and admits, and returns each running sequence with the tokens that it has yet to feed.
    /// They all fit, so a prompt is begun only if the cache has room for all of it now.
    fn make_room(&mut self) -> Result<Vec<(SequenceId, usize)>> {
        let unfed = self
            .running
            .iter()
            .map(|(id, request)| Ok((*id, request.tokens.len() - self.cache.length(*id)?)));
        let mut unfed = unfed.collect::<Result<Vec<_>>>()?;
        while !self.cache.fits(&unfed)? {
            let (id, youngest) = self.running.pop().context("an empty step does not fit")?;
            unfed.pop();
            self.cache.remove(id)?;
            self.waiting.push_front(youngest);
            self.totals.preemptions += 1;
        }
        while unfed.iter().map(|share| share.1).sum::<usize>() < self.step_tokens
            && let Some(request) = self.waiting.pop_front()
        {
            let id = self.cache.add_sequence()?;
            unfed.push((id, request.tokens.len()));
            if !self.cache.fits(&unfed)? {
                anyhow::ensure!(!self.running.is_empty(), "a request is larger than the cache");
                unfed.pop();
                self.cache.remove(id)?;
                self.waiting.push_front(request);
                break;
            }
            self.running.push((id, request));
        }
        Ok(unfed)
    }

    fn record(
        &mut self,
        request: &mut Request<Tag>,
        sample: candle_core::Result<Sample>,
    ) -> Result<Option<FinishReason>> {
        let sample = sample?;
        if self.end_tokens.contains(&sample.token()) {
            return Ok(Some(FinishReason::Stop));
        }
        self.totals.new_tokens += 1;
        request.tokens.push(sample.token());
        request.answer.push(sample);
        Ok((request.answer.len() == request.max_tokens).then_some(FinishReason::Length))
    }
}
