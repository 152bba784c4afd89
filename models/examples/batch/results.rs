//! The program's output: a JSON object per answer, and the totals.

use std::fmt;
use std::io::Write;

use anyhow::{Error, Result};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use crate::common::answer::{Answer, Ending};
use crate::common::console::{one_line, per_second};
use crate::job::Job;
use crate::lines::Origin;

#[derive(Default)]
pub struct Summary {
    pub answered: usize,
    pub failed: usize,
    pub totals: Totals,
}

#[derive(Default)]
pub struct Totals {
    /// The time in steps, without any that was spent waiting for requests.
    pub seconds: f64,
    pub steps: u64,
    /// The steps that a CUDA graph served.
    pub replayed_steps: u64,
    pub fed_tokens: u64,
    pub cached_tokens: u64,
    pub new_tokens: u64,
    pub preemptions: u64,
    pub fed_drafts: u64,
    pub accepted_drafts: u64,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { answered, failed, totals } = self;
        let Totals { seconds, steps, fed_tokens, new_tokens, preemptions, .. } = *totals;
        let rate = per_second(new_tokens as usize, seconds);
        write!(f, "{answered} answered, {failed} failed; ")?;
        write!(f, "{new_tokens} new tokens in {seconds:.2} s, {rate:.1} tokens/s; ")?;
        write!(f, "{fed_tokens} tokens fed in {steps} steps, with {preemptions} preemptions")?;
        if totals.cached_tokens > 0 {
            write!(f, "; {} prompt tokens were cached", totals.cached_tokens)?;
        }
        if totals.fed_drafts > 0 {
            write!(f, "; {} of {} drafts accepted", totals.accepted_drafts, totals.fed_drafts)?;
        }
        if totals.replayed_steps > 0 {
            write!(f, "; {} steps replayed", totals.replayed_steps)?;
        }
        Ok(())
    }
}

/// Which answer a result is. Only the answers of a line that has `n` show their index.
pub struct Label {
    origin: Origin,
    index: Option<usize>,
}

impl Label {
    pub fn of_line(origin: Origin) -> Self {
        Self { origin, index: None }
    }

    pub fn of_answer(job: &Job, index: usize) -> Self {
        Self { origin: job.origin.clone(), index: job.n.map(|_| index) }
    }
}

pub struct Results<'a> {
    out: &'a mut dyn Write,
    pub progress: ProgressBar,
    pub summary: Summary,
}

impl<'a> Results<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { out, progress: ProgressBar::hidden(), summary: Summary::default() }
    }

    pub fn answer(
        &mut self,
        label: Label,
        answer: &Answer<'_>,
        ending: Ending,
        cached_tokens: usize,
    ) -> Result<()> {
        self.summary.answered += 1;
        let mut result = json!({
            "tokens": answer.tokens(),
            "text": answer.text(),
            "finish_reason": ending,
            "cached_tokens": cached_tokens,
        });
        if let entries @ [_, ..] = &answer.logprobs()[..] {
            result["logprobs"] = entries.into();
        }
        self.write(label, result)
    }

    pub fn error(&mut self, label: Label, error: &Error) -> Result<()> {
        self.summary.failed += 1;
        let line = label.origin.line;
        self.write(
            label,
            json!({"line": line, "error": format!("line {line}: {}", one_line(error))}),
        )
    }

    fn write(&mut self, label: Label, mut result: Value) -> Result<()> {
        result["id"] = label.origin.id;
        if let Some(index) = label.index {
            result["index"] = index.into();
        }
        self.progress.suspend(|| writeln!(self.out, "{result}").and_then(|()| self.out.flush()))?;
        self.progress.inc(1);
        Ok(())
    }
}
