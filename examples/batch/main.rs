//! Serves a file of requests at once, with continuous batching on a paged cache.
//!
//! ```text
//! cargo run --release --example batch -- --requests requests.jsonl
//! ```

#[path = "../common/mod.rs"]
mod common;
mod lines;
mod scheduler;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Error, Result, anyhow, ensure};
use candle_decode::kv_cache::Capacity;
use candle_decode::sampler::{Sample, Sampler};
use clap::Parser;
use indicatif::ProgressBar;
use serde_json::json;

use common::options::{ModelOptions, OpenModel, finish, one_line, per_second};
use common::settings::{DEFAULT_MAX_TOKENS, Settings, logprobs};
use lines::Origin;
use scheduler::{FinishReason, Request, Scheduler, Totals};

const PAGE_SIZE: usize = 32;
/// Unless one request needs more.
const MOST_DEFAULT_CACHE_TOKENS: usize = 16_384;

/// Serves a file of requests at once, with continuous batching on a paged cache.
#[derive(Parser)]
struct Args {
    /// JSON lines, each with `id`, `prompt` and any of `generate`'s sampling settings
    #[arg(long)]
    requests: PathBuf,
    /// The cache's size, rounded up to pages of 32 [default: what all requests need, up to 16384]
    #[arg(long)]
    cache_tokens: Option<NonZeroUsize>,
    #[command(flatten)]
    model: ModelOptions,
}

#[derive(Default)]
struct Summary {
    answered: usize,
    failed: usize,
    totals: Totals,
    seconds: f64,
}

impl std::fmt::Display for Summary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            answered,
            failed,
            seconds,
            totals: Totals { steps, replayed_steps, fed_tokens, new_tokens, preemptions },
        } = self;
        let rate = per_second(*new_tokens, *seconds);
        write!(
            f,
            "{answered} answered, {failed} failed; {new_tokens} new tokens in {seconds:.2} s, {rate:.1} tokens/s; "
        )?;
        write!(f, "{fed_tokens} tokens fed in {steps} steps, with {preemptions} preemptions")?;
        if *replayed_steps > 0 {
            write!(f, "; {replayed_steps} steps replayed")?;
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    finish(serve(&Args::parse(), &mut std::io::stdout().lock()))
}

/// The prompt's tokens, the most new ones, and the sampler of a request that fits `cache_tokens`.
fn admit(
    model: &OpenModel<'_>,
    (prompt, settings): (String, Settings),
    cache_tokens: usize,
) -> Result<(Vec<u32>, usize, Sampler)> {
    let (prompt, room_in_context) = model.encode(&prompt).context("`prompt`")?;
    let sampler = settings.sampler(&prompt, model.chat.vocabulary)?;
    let length = prompt.len();
    ensure!(
        length <= cache_tokens,
        "`prompt` has {length} tokens, more than the cache's {cache_tokens}"
    );
    let room_in_cache = cache_tokens - length + 1;
    let max_tokens =
        settings.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS.min(room_in_cache)).min(room_in_context);
    ensure!(
        max_tokens <= room_in_cache,
        "`max_tokens` is {max_tokens}, but after the prompt a cache of {cache_tokens} has room for {room_in_cache}"
    );
    Ok((prompt, max_tokens, sampler))
}

fn serve(args: &Args, out: &mut impl Write) -> Result<Summary> {
    let file = std::fs::read(&args.requests)
        .with_context(|| format!("cannot read {}", args.requests.display()))?;
    let opened = args.model.open()?;
    let mut summary = Summary::default();
    let mut report = |Origin { line, id }: Origin,
                      outcome: Result<(Vec<Sample>, FinishReason)>|
     -> Result<()> {
        let result = match outcome {
            Ok((answer, finish_reason)) => {
                summary.answered += 1;
                let tokens: Vec<_> = answer.iter().map(Sample::token).collect();
                let text = opened.chat.tokenizer.decode(&tokens, true).map_err(Error::msg)?;
                let mut result = json!({"id": id, "tokens": tokens, "text": text, "finish_reason": finish_reason});
                if let entries @ [_, ..] = &logprobs(&answer)[..] {
                    result["logprobs"] = entries.into();
                }
                result
            }
            Err(error) => {
                summary.failed += 1;
                json!({"id": id, "line": line, "error": format!("line {line}: {}", one_line(&error))})
            }
        };
        writeln!(out, "{result}")?;
        Ok(out.flush()?)
    };

    let limit =
        args.cache_tokens.map(|tokens| tokens.get().div_ceil(PAGE_SIZE).saturating_mul(PAGE_SIZE));
    let mut requests = Vec::new();
    for (origin, parsed) in lines::parse(&file) {
        match parsed.and_then(|parsed| admit(&opened, parsed, limit.unwrap_or(usize::MAX))) {
            Ok((_, 0, _)) => report(origin, Ok((Vec::new(), FinishReason::Length)))?,
            Ok((prompt, max_tokens, sampler)) => {
                requests.push(Request::new(origin, prompt, max_tokens, sampler))
            }
            Err(error) => report(origin, Err(error))?,
        }
    }
    let needs = requests.iter().map(|request| request.cache_tokens().next_multiple_of(PAGE_SIZE));
    let Some(largest) = needs.clone().max() else { return Ok(summary) };
    let cache_tokens =
        limit.unwrap_or(needs.sum::<usize>().min(MOST_DEFAULT_CACHE_TOKENS).max(largest));

    let model = opened.load(largest)?;
    let new_cache = |tokens| model.new_cache(Capacity::tokens(tokens).page_size(PAGE_SIZE));
    let cache = match new_cache(cache_tokens) {
        // Requests that ask for more than memory holds must not fail the others.
        Err(error) if limit.is_none() && cache_tokens > MOST_DEFAULT_CACHE_TOKENS => {
            for request in requests
                .extract_if(.., |request| request.cache_tokens() > MOST_DEFAULT_CACHE_TOKENS)
            {
                let needed = request.cache_tokens();
                report(
                    request.tag,
                    Err(anyhow!(
                        "`prompt` and `max_tokens` need a cache of {needed} tokens: {error}"
                    )),
                )?;
            }
            new_cache(MOST_DEFAULT_CACHE_TOKENS)?
        }
        cache => cache?,
    };
    let mut scheduler =
        Scheduler::new(opened.runner(&model), model.step_tokens(), cache, &opened.chat.end_tokens);
    let (progress, start) = (ProgressBar::new(requests.len() as u64), Instant::now());
    requests.into_iter().for_each(|request| scheduler.submit(request));
    while !scheduler.is_idle() {
        for (request, outcome) in scheduler.step()? {
            progress
                .suspend(|| report(request.tag, outcome.map(|reason| (request.answer, reason))))?;
            progress.inc(1);
        }
    }
    progress.finish_and_clear();
    Ok(Summary { totals: scheduler.totals, seconds: start.elapsed().as_secs_f64(), ..summary })
}
