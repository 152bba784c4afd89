//! Answers a prompt with a model that runs on candle-decode.
//!
//! ```text
//! cargo run --release --example generate -- --prompt "Why is the sky blue?"
//! ```

#[path = "../common/mod.rs"]
mod common;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_decode::kv_cache::Capacity;
use candle_decode::scheduler::FinishReason;
use clap::Parser;
use serde::Serialize;

use common::answer::Answer;
use common::chat::Prompt;
use common::console::{Stdout, finish, per_second};
use common::lookup;
use common::options::{ModelOptions, OpenModel};
use common::settings::{DEFAULT_MAX_TOKENS, Settings};
use common::stream;
use common::template::Message;

/// Answers a prompt with a model that runs on candle-decode.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    /// The text to answer
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// A system message to put before the prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    settings: Settings,
    /// Print one line of JSON in place of the streamed text
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    prompt_tokens: usize,
    /// Without the end token.
    tokens: Vec<u32>,
    text: String,
    /// Up to the first new token.
    prefill_seconds: f64,
    decode_seconds: f64,
    /// The prompt counts as one.
    forward_passes: usize,
    /// Those of them that a CUDA graph served.
    replayed_passes: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    logprobs: Vec<serde_json::Value>,
    #[serde(skip)]
    decoded: usize,
    #[serde(skip)]
    drafted: usize,
    #[serde(skip)]
    accepted: usize,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self { prompt_tokens, decoded, drafted, accepted, .. } = self;
        write!(
            f,
            "prefill: {prompt_tokens} tokens, {:.1} tokens/s; ",
            per_second(prompt_tokens, self.prefill_seconds)
        )?;
        write!(
            f,
            "decode: {decoded} tokens, {:.1} tokens/s",
            per_second(decoded, self.decode_seconds)
        )?;
        if let Some(percent) = (100 * accepted).checked_div(drafted) {
            write!(f, "; acceptance rate: {percent}% ({accepted} of {drafted} drafts)")?;
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    finish(generate(&Args::parse(), &mut Stdout))
}

fn generate(args: &Args, out: &mut impl Write) -> Result<Report> {
    let opened = args.model.open()?;
    let (prompt, room) = encode(args, &opened)?;
    let mut report = Report { prompt_tokens: prompt.len(), ..Report::default() };
    let max_tokens = args.settings.max_tokens().unwrap_or(DEFAULT_MAX_TOKENS).min(room);
    let anchor = stream::anchor(&opened.chat.tokenizer, &prompt);
    let request = args.settings.request(prompt, &opened.chat)?.max_tokens(max_tokens);
    let mut answer = Answer::new(&opened.chat.tokenizer, anchor, args.settings.stops()?);

    let cache_tokens = (report.prompt_tokens + lookup::MAX_DRAFTS).saturating_add(max_tokens);
    let cache = opened.new_cache(Capacity::tokens(cache_tokens))?;
    let model = opened.load(cache_tokens)?;
    let mut engine = opened.engine(&model, cache)?;
    if max_tokens > 0 {
        engine.scheduler.submit(&request)?;
    }
    while !engine.scheduler.is_idle() {
        let is_prefill = report.forward_passes == 0;
        let start = Instant::now();
        let output = engine.step()?.pop();
        let seconds =
            if is_prefill { &mut report.prefill_seconds } else { &mut report.decode_seconds };
        *seconds += start.elapsed().as_secs_f64();
        // A long prompt takes several steps, and only the last has an output.
        let Some(output) = output else { continue };
        report.forward_passes += 1;
        if !is_prefill {
            let drew_end_token = matches!(output.finish, Some(FinishReason::EndToken(_)));
            report.decoded += output.samples.len() + usize::from(drew_end_token);
        }

        let id = output.answer;
        let printed = answer.text().len();
        // What was held back comes out before any error.
        let ending = answer.extend(output);
        if !args.json {
            write!(out, "{}", &answer.text()[printed..])?;
            out.flush()?;
        }
        if ending?.is_some() {
            engine.scheduler.cancel_answer(id);
        }
    }

    let stats = engine.scheduler.stats();
    let report = Report {
        tokens: answer.tokens(),
        text: answer.text().into(),
        logprobs: answer.logprobs(),
        replayed_passes: engine.runner.replayed_passes(),
        drafted: stats.fed_drafts as usize,
        accepted: stats.accepted_drafts as usize,
        ..report
    };
    if args.json {
        write!(out, "{}", serde_json::to_string(&report)?)?;
    }
    writeln!(out)?;
    Ok(report)
}

/// The prompt's tokens, and how many new ones the model's context has room for.
fn encode(args: &Args, model: &OpenModel<'_>) -> Result<(Vec<u32>, usize)> {
    let Some(system) = &args.system else {
        return model.encode(&Prompt::Text(args.prompt.clone()));
    };
    ensure!(!args.prompt.is_empty(), "the prompt is empty");
    let messages = vec![Message::new("system", system), Message::new("user", &args.prompt)];
    model.encode(&Prompt::Messages(messages)).context("--system and --prompt")
}
