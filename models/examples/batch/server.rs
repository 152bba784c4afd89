//! The answers that are under way, between the engine and the results.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Instant;

use anyhow::{Result, anyhow};
use candle_decode::scheduler::{AnswerId, SubmitError};
use candle_decode_models::Engine;

use crate::lines::{Origin, Request};
use crate::results::{Answer, Label, Results, Summary};

/// Further requests stay in their file or pipe, so memory does not grow with their number.
const MAX_WAITING: usize = 1024;

pub struct Server<'a> {
    engine: Engine,
    answers: HashMap<AnswerId, (Label, Answer)>,
    pub results: Results<'a>,
}

impl<'a> Server<'a> {
    pub fn new(engine: Engine, results: Results<'a>) -> Self {
        Self { engine, answers: HashMap::new(), results }
    }

    pub fn is_idle(&self) -> bool {
        self.engine.is_idle()
    }

    /// How many more requests it takes before the next step.
    pub fn room(&self) -> usize {
        MAX_WAITING.saturating_sub(self.engine.stats().waiting)
    }

    pub fn submit(&mut self, origin: Origin, request: &Request) -> Result<()> {
        let prompt_tokens = request.job.prompt_tokens();
        let error = match self.engine.submit(&request.job) {
            Ok(id) => {
                for index in 0..request.job.answers() {
                    let label = Label::of_answer(&origin, request, index);
                    self.answers.insert(id.answer(index), (label, Answer::default()));
                }
                return Ok(());
            }
            Err(SubmitError::TooLong { limit, .. }) if prompt_tokens > limit => {
                anyhow!(
                    "`prompt` has {prompt_tokens} tokens, more than the {limit} that the cache holds"
                )
            }
            Err(error) => error.into(),
        };
        self.results.error(&Label::of_line(origin), &error)
    }

    /// Runs one forward pass, and writes the answers that it ends.
    pub fn step(&mut self) -> Result<()> {
        let start = Instant::now();
        for update in self.engine.step()? {
            let Entry::Occupied(mut entry) = self.answers.entry(update.answer) else { continue };
            let (_, answer) = entry.get_mut();
            answer.text += &update.text;
            answer.tokens.extend(update.samples.iter().map(|sample| sample.token()));
            answer.logprobs.extend(update.logprobs());
            let Some(finish) = update.finish else { continue };
            let (label, answer) = entry.remove();
            let cached_tokens = update.cached_tokens;
            match finish.reason() {
                Ok(finish_reason) => self
                    .results
                    .answer(&label, &Answer { finish_reason, cached_tokens, ..answer })?,
                Err(error) => self.results.error(&label, &error)?,
            }
        }
        self.results.summary.seconds += start.elapsed().as_secs_f64();
        Ok(())
    }

    /// Serves the requests that it has to their ends.
    pub fn finish(mut self) -> Result<Summary> {
        while !self.is_idle() {
            self.step()?;
        }
        self.results.progress.finish_and_clear();
        let replayed_steps = self.engine.replayed_steps() as u64;
        Ok(Summary { replayed_steps, totals: self.engine.stats(), ..self.results.summary })
    }
}
