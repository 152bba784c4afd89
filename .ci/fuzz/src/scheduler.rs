//! Any series of submissions, cancellations and batches on a scheduler. Each answer must have the
//! tokens that it gets from a plain loop over a cache and a sampler of its own.

use std::collections::BTreeMap;

use candle_core::{Device, Result};
use candle_decode::DraftTree;
use candle_decode::kv_cache::Capacity;
use candle_decode::sampler::{Proposal, Sample, Sampler, SamplingParams};
use candle_decode::scheduler::{
    AnswerId, FinishReason, Output, Request, Scheduler, SchedulerConfig, SubmitError,
};

use crate::choices::Choices;
use crate::scheduler_model::{Model, VOCABULARY};

const MOST_CALLS: usize = 40;
/// This is far more than the requests of one input can take, unless one of them is stuck.
const MOST_BATCHES: usize = 20_000;

struct Job {
    prompt: Vec<u32>,
    params: SamplingParams,
    max_tokens: usize,
    end_token: u32,
}

/// What an answer has yet to give.
struct Expected {
    tokens: Vec<u32>,
    meets_end_token: bool,
}

struct Server {
    model: Model,
    /// The number of positions in the model's RoPE tables, of which the scheduler is not told.
    positions: usize,
    scheduler: Scheduler,
    step_tokens: usize,
    open: BTreeMap<AnswerId, Expected>,
}

fn token(c: &mut Choices) -> u32 {
    c.within(0..=VOCABULARY - 1) as u32
}

impl Server {
    fn alone(&self, job: &Job, seed: u64) -> Result<Expected> {
        let mut cache = self.model.cache(Capacity::tokens(64))?;
        let sequence = cache.add_sequence()?;
        let mut sampler = Sampler::new(job.params.clone(), seed)?.with_prompt(&job.prompt);
        let mut text = job.prompt.clone();
        let mut meets_end_token = false;
        while text.len() < job.prompt.len() + job.max_tokens && text.len() <= self.positions {
            let new = &text[cache.length(sequence)?..];
            let mut step = cache.begin_step(&[(sequence, new.len())])?;
            let token = sampler.sample(&self.model.forward((new, &mut step))?)?;
            step.commit()?;
            if token == job.end_token {
                meets_end_token = true;
                break;
            }
            text.push(token);
        }
        Ok(Expected { tokens: text.split_off(job.prompt.len()), meets_end_token })
    }

    fn submit(&mut self, c: &mut Choices) -> Result<()> {
        // Prompts start alike, so that they share prefixes.
        let mut prompt = Vec::from_iter((0..c.within(0..=20) as u32).map(|at| at * at % 7));
        prompt.extend(c.list(1..=3, token));
        let plain = SamplingParams::default();
        let penalised = plain.clone().top_p(0.8).repetition_penalty(1.4);
        let params = c.pick(&[plain.clone().temperature(0.0), plain, penalised]);
        let job = Job { prompt, params, max_tokens: c.within(1..=10), end_token: token(c) };
        let seed = c.seed();
        let answers = c.pick(&[1, 1, 2, 3]);
        let request = Request::new(job.prompt.clone())
            .sampling(job.params.clone())
            .seed(seed)
            .max_tokens(job.max_tokens)
            .end_tokens([job.end_token])
            .answers(answers)
            .cache_key([u8::from(c.one_in(4))]);

        let before = self.scheduler.stats();
        let id = match self.scheduler.submit(&request) {
            Ok(id) => id,
            Err(SubmitError::Invalid(error)) => return Err(error),
            Err(_) => {
                assert_eq!(self.scheduler.stats(), before);
                return Ok(());
            }
        };
        for index in 0..answers {
            self.open.insert(id.answer(index), self.alone(&job, seed + index as u64)?);
        }
        Ok(())
    }

    fn cancel(&mut self, c: &mut Choices) {
        let id = c.pick(&Vec::from_iter(self.open.keys().copied()));
        if c.one_in(2) {
            assert!(self.scheduler.cancel(id.request));
            self.open.retain(|other, _| other.request != id.request);
        } else {
            assert!(self.scheduler.cancel_answer(id));
            self.open.remove(&id);
        }
        assert!(!self.scheduler.cancel_answer(id));
    }

    /// Runs one batch, with chains of drafts that are mostly right. The batch may be dropped.
    fn step(&mut self, c: &mut Choices) -> Result<()> {
        let mut guesses = Vec::new();
        for (&id, expected) in &self.open {
            if c.one_in(4) {
                let mut right = expected.tokens.iter().copied();
                let tokens = c.list(1..=5, |c| {
                    right.next().filter(|_| !c.one_in(5)).unwrap_or_else(|| token(c))
                });
                guesses.push((id, DraftTree::chain(tokens.len()), tokens));
            }
        }
        let drafts = guesses.iter().map(|(id, chain, tokens)| (*id, Proposal::new(chain, tokens)));
        let mut batch = self.scheduler.next_batch_with_drafts(drafts)?.expect("an open answer");
        assert!((1..=self.step_tokens).contains(&batch.inputs().0.len()));
        let logits = self.model.forward(batch.inputs())?;
        if !c.one_in(10) {
            batch.finish(&logits)?.into_iter().for_each(|output| self.compare(output));
        }
        Ok(())
    }

    fn compare(&mut self, output: Output) {
        let expected = self.open.get_mut(&output.answer).expect("an answer that has not ended");
        let tokens = Vec::from_iter(output.samples.iter().map(Sample::token));
        assert_eq!(tokens, Vec::from_iter(expected.tokens.drain(..tokens.len())));
        let has_met_end_token = match output.finish {
            None => return assert!(!output.ends_request),
            Some(FinishReason::EndToken(_)) => true,
            Some(FinishReason::Length) => false,
            Some(other) => panic!("{other:?}"),
        };
        assert!(expected.tokens.is_empty());
        assert_eq!(has_met_end_token, expected.meets_end_token);
        self.open.remove(&output.answer);
        let has_siblings = self.open.keys().any(|other| other.request == output.answer.request);
        assert_eq!(output.ends_request, !has_siblings);
    }
}

pub fn requests(c: &mut Choices) -> Result<()> {
    let windows = [(); 2].map(|()| c.one_in(3).then(|| c.within(1..=9)));
    let positions = c.pick(&[64, 64, 16, 9]);
    let model = Model::with_positions(positions, windows, &Device::Cpu)?;
    let capacity = match c.one_in(6) {
        true => Capacity::dense(c.within(1..=3), c.within(8..=40)),
        false => Capacity::tokens(c.within(8..=70)).page_size(c.within(1..=6)),
    };
    let step_tokens = c.pick(&[64, 16, 9, 5, 2, 1]);
    let config = SchedulerConfig::new(VOCABULARY)
        .step_tokens(step_tokens)
        .max_running(c.within(1..=8))
        .max_waiting(c.within(1..=6));
    let scheduler = Scheduler::new(model.cache(capacity)?, config)?;
    let mut server = Server { model, positions, scheduler, step_tokens, open: BTreeMap::new() };

    for _ in 0..MOST_CALLS {
        match c.within(0..=9) {
            _ if !c.are_left() => break,
            _ if server.open.is_empty() => server.submit(c)?,
            0..6 => server.step(c)?,
            6..9 => server.submit(c)?,
            _ => server.cancel(c),
        }
    }
    for _ in 0..MOST_BATCHES {
        if !server.open.is_empty() {
            server.step(c)?;
        }
    }
    assert!(server.open.is_empty() && server.scheduler.is_idle());
    assert_eq!(server.scheduler.stats().used_cache_tokens, 0);
    Ok(())
}
