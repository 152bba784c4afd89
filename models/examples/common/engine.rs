//! A scheduler with its model: the body of a serving loop.

use candle_core::Result;
use candle_decode::graph::GraphRunner;
use candle_decode::sampler::Proposal;
use candle_decode::scheduler::{Output, Scheduler};

use super::lookup;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Drafter {
    /// From n-grams of the prompt and the answer
    Lookup,
}

pub struct Engine<'a> {
    pub scheduler: Scheduler,
    pub runner: GraphRunner<'a>,
    pub drafter: Option<Drafter>,
}

impl Engine<'_> {
    /// Runs one forward pass, unless no request is left.
    pub fn step(&mut self) -> Result<Vec<Output>> {
        let mut drafts = Vec::new();
        if let Some(Drafter::Lookup) = self.drafter {
            for (answer, text) in self.scheduler.running() {
                drafts.push((answer, lookup::draft(text, lookup::MAX_DRAFTS)?));
            }
        }
        let proposals =
            drafts.iter().map(|(id, (tree, tokens))| (*id, Proposal::new(tree, tokens)));
        let Some(mut batch) = self.scheduler.next_batch_with_drafts(proposals)? else {
            return Ok(Vec::new());
        };
        let (tokens, step) = batch.inputs();
        let logits = self.runner.forward(tokens, step)?;
        batch.finish(&logits)
    }
}
