//! The answers that are under way, between the scheduler and the results.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Instant;

use anyhow::Result;
use candle_decode::scheduler::AnswerId;
use tokenizers::Tokenizer;

use crate::common::answer::Answer;
use crate::common::engine::Engine;
use crate::job::Job;
use crate::results::{Label, Results, Summary, Totals};

/// Further requests stay in their file or pipe, so memory does not grow with their number.
const MAX_WAITING: usize = 1024;

pub struct Server<'a> {
    engine: Engine<'a>,
    tokenizer: &'a Tokenizer,
    answers: HashMap<AnswerId, (Label, Answer<'a>)>,
    pub results: Results<'a>,
    seconds: f64,
}

impl<'a> Server<'a> {
    pub fn new(engine: Engine<'a>, tokenizer: &'a Tokenizer, results: Results<'a>) -> Self {
        Self { engine, tokenizer, answers: HashMap::new(), results, seconds: 0.0 }
    }

    pub fn is_idle(&self) -> bool {
        self.engine.scheduler.is_idle()
    }

    /// How many more requests it takes before the next step.
    pub fn room(&self) -> usize {
        MAX_WAITING.saturating_sub(self.engine.scheduler.stats().waiting)
    }

    pub fn submit(&mut self, job: Job) -> Result<()> {
        let request = match self.engine.scheduler.submit(&job.request) {
            Ok(request) => request,
            Err(error) => return self.results.error(Label::of_line(job.origin), &error.into()),
        };
        for index in 0..job.answers() {
            let answer = Answer::new(self.tokenizer, job.anchor, job.stops.clone());
            self.answers.insert(request.answer(index), (Label::of_answer(&job, index), answer));
        }
        Ok(())
    }

    /// Runs one forward pass, and writes the answers that it ends.
    pub fn step(&mut self) -> Result<()> {
        let start = Instant::now();
        for output in self.engine.step()? {
            let (id, cached_tokens) = (output.answer, output.cached_tokens);
            let Entry::Occupied(mut entry) = self.answers.entry(id) else { continue };
            let Some(outcome) = entry.get_mut().1.extend(output).transpose() else { continue };
            self.engine.scheduler.cancel_answer(id);
            let (label, answer) = entry.remove();
            match outcome {
                Ok(ending) => self.results.answer(label, &answer, ending, cached_tokens)?,
                Err(error) => self.results.error(label, &error)?,
            }
        }
        self.seconds += start.elapsed().as_secs_f64();
        Ok(())
    }

    /// Serves the requests that it has to their ends.
    pub fn finish(mut self) -> Result<Summary> {
        while !self.is_idle() {
            self.step()?;
        }
        self.results.progress.finish_and_clear();
        let stats = self.engine.scheduler.stats();
        let totals = Totals {
            seconds: self.seconds,
            steps: stats.steps,
            replayed_steps: self.engine.runner.replayed_passes() as u64,
            fed_tokens: stats.fed_tokens,
            cached_tokens: stats.cached_tokens,
            new_tokens: stats.new_tokens,
            preemptions: stats.preemptions,
            fed_drafts: stats.fed_drafts,
            accepted_drafts: stats.accepted_drafts,
        };
        Ok(Summary { totals, ..self.results.summary })
    }
}
