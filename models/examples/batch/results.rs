//! The program's output: a JSON object per answer, and the totals.

use std::fmt;
use std::io::Write;

use anyhow::{Error, Result};
use candle_decode::scheduler::SchedulerStats;
use candle_decode_models::console::{one_line, per_second};
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::lines::{Origin, Request};

#[derive(Default)]
pub struct Summary {
    pub answered: usize,
    pub failed: usize,
    /// The time in steps, without any that was spent waiting for requests.
    pub seconds: f64,
    /// The steps that a CUDA graph served.
    pub replayed_steps: u64,
    pub totals: SchedulerStats,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { answered, failed, seconds, replayed_steps, totals } = *self;
        let SchedulerStats { steps, fed_tokens, new_tokens, preemptions, .. } = totals;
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
        if replayed_steps > 0 {
            write!(f, "; {replayed_steps} steps replayed")?;
        }
        Ok(())
    }
}

/// Which answer a result is.
pub struct Label {
    origin: Origin,
    index: Option<usize>,
}

impl Label {
    pub fn of_line(origin: Origin) -> Self {
        Self { origin, index: None }
    }

    pub fn of_answer(origin: &Origin, request: &Request, index: usize) -> Self {
        Self { origin: origin.clone(), index: request.shows_index.then_some(index) }
    }
}

#[derive(Default, Serialize)]
pub struct Answer {
    pub text: String,
    pub tokens: Vec<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<Value>,
    pub finish_reason: &'static str,
    pub cached_tokens: usize,
}

#[derive(Serialize)]
struct Labelled<'a, T> {
    id: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(flatten)]
    result: T,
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

    pub fn answer(&mut self, label: &Label, answer: &Answer) -> Result<()> {
        self.summary.answered += 1;
        self.write(label, answer)
    }

    pub fn error(&mut self, label: &Label, error: &Error) -> Result<()> {
        self.summary.failed += 1;
        let line = label.origin.line;
        let message = format!("line {line}: {}", one_line(error));
        self.write(label, serde_json::json!({"line": line, "error": message}))
    }

    fn write(&mut self, label: &Label, result: impl Serialize) -> Result<()> {
        let labelled = Labelled { id: label.origin.id.as_deref(), index: label.index, result };
        let line = serde_json::to_string(&labelled)?;
        self.progress.suspend(|| writeln!(self.out, "{line}").and_then(|()| self.out.flush()))?;
        self.progress.inc(1);
        Ok(())
    }
}
