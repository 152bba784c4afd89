//! Serves many requests at once, from a file or from a pipe, on the crate's scheduler.
//!
//! ```text
//! cargo run --release --example batch -- --requests requests.jsonl
//! ```

#[path = "../common/mod.rs"]
mod common;
mod job;
mod lines;
mod results;
mod server;
#[cfg(test)]
mod tests;

use std::io::{BufRead, BufReader, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow};
use candle_decode::kv_cache::{Capacity, KvCache};
use clap::Parser;
use indicatif::ProgressBar;

use common::answer::{Answer, Ending};
use common::console::{Stdout, finish};
use common::options::{ModelOptions, OpenModel};
use job::Job;
use lines::{Line, Origin};
use results::{Label, Results, Summary};
use server::Server;

const PAGE_SIZE: usize = 32;
/// A file's requests get less if they need less, and more if one of them needs more.
const DEFAULT_CACHE_TOKENS: usize = 16_384;
/// The lines of a pipe that are read during a step.
const LINES_AHEAD: usize = 256;

/// Serves many requests at once, with continuous batching and shared prefixes on a paged cache.
#[derive(Parser)]
struct Args {
    /// JSON lines, each with `id`, `prompt` or `messages`, and any settings. `-` reads standard input as it comes
    #[arg(long)]
    requests: PathBuf,
    /// The cache's size, rounded up to pages of 32 [default: 16384, or what a file's requests need]
    #[arg(long)]
    cache_tokens: Option<NonZeroUsize>,
    #[command(flatten)]
    model: ModelOptions,
}

impl Args {
    fn cache_tokens(&self) -> Option<usize> {
        self.cache_tokens.map(|tokens| tokens.get().div_ceil(PAGE_SIZE).saturating_mul(PAGE_SIZE))
    }
}

fn main() -> ExitCode {
    finish(serve(&Args::parse(), &mut Stdout))
}

fn serve(args: &Args, out: &mut impl Write) -> Result<Summary> {
    if args.requests.as_os_str() == "-" {
        return serve_pipe(args, BufReader::new(std::io::stdin()), out);
    }
    let file = std::fs::read(&args.requests)
        .with_context(|| format!("cannot read {}", args.requests.display()))?;
    serve_file(args, &file, out)
}

/// Reads all requests first, so that the cache and the RoPE tables are no larger than they need.
fn serve_file(args: &Args, file: &[u8], out: &mut impl Write) -> Result<Summary> {
    let opened = args.model.open()?;
    let mut results = Results::new(out);
    let limit = args.cache_tokens();
    let mut jobs = Vec::new();
    for line in lines::read(file) {
        jobs.extend(admit(line?, &opened, limit.unwrap_or(usize::MAX), &mut results)?);
    }
    let Some(longest) = jobs.iter().map(Job::min_cache_tokens).max() else {
        return Ok(results.summary);
    };
    let cache = match limit {
        Some(tokens) => new_cache(&opened, tokens)?,
        None => cache_for(&mut jobs, longest, &opened, &mut results)?,
    };
    // Jobs for which there was no memory are gone by now.
    let model = opened.load(jobs.iter().map(Job::min_cache_tokens).fold(1, usize::max))?;

    results.progress = ProgressBar::new(jobs.iter().map(|job| job.answers() as u64).sum());
    let mut server = Server::new(opened.engine(&model, cache)?, &opened.chat.tokenizer, results);
    for job in jobs {
        while server.room() == 0 {
            server.step()?;
        }
        server.submit(job)?;
    }
    server.finish()
}

/// Answers each request as it arrives, until the input ends.
fn serve_pipe(
    args: &Args,
    input: impl BufRead + Send + 'static,
    out: &mut impl Write,
) -> Result<Summary> {
    let opened = args.model.open()?;
    let cache_tokens = args.cache_tokens().unwrap_or(DEFAULT_CACHE_TOKENS);
    let cache = new_cache(&opened, cache_tokens)?;
    let model = opened.load(cache_tokens)?;
    let engine = opened.engine(&model, cache)?;
    let mut server = Server::new(engine, &opened.chat.tokenizer, Results::new(out));

    // A read blocks, so it has a thread of its own.
    let (sender, arrivals) = mpsc::sync_channel(LINES_AHEAD);
    std::thread::spawn(move || lines::read(input).try_for_each(|line| sender.send(line).ok()));
    loop {
        let awaited = match server.is_idle().then(|| arrivals.recv()) {
            Some(Err(mpsc::RecvError)) => return server.finish(),
            Some(Ok(line)) => Some(line),
            None => None,
        };
        for line in awaited.into_iter().chain(arrivals.try_iter()).take(server.room()) {
            let line = line.context("cannot read standard input")?;
            if let Some(job) = admit(line, &opened, cache_tokens, &mut server.results)? {
                server.submit(job)?;
            }
        }
        server.step()?;
    }
}

/// The job of a line that needs the model. Any other line gets its results at once.
fn admit(
    (origin, line): (Origin, Result<Line>),
    model: &OpenModel<'_>,
    cache_tokens: usize,
    results: &mut Results<'_>,
) -> Result<Option<Job>> {
    match line.and_then(|line| Job::new(origin.clone(), line, model, cache_tokens)) {
        Ok(job) if job.max_tokens > 0 => return Ok(Some(job)),
        Ok(job) => {
            let empty = Answer::new(&model.chat.tokenizer, None, Vec::new());
            for index in 0..job.answers() {
                results.answer(Label::of_answer(&job, index), &empty, Ending::Length, 0)?;
            }
        }
        Err(error) => results.error(Label::of_line(origin), &error)?,
    }
    Ok(None)
}

/// The default cache of a file. Jobs that need more than memory holds are refused, so that the others go on.
fn cache_for(
    jobs: &mut Vec<Job>,
    longest: usize,
    model: &OpenModel<'_>,
    results: &mut Results<'_>,
) -> Result<KvCache> {
    let all_at_once = jobs.iter().map(Job::max_cache_tokens).fold(0, usize::saturating_add);
    let error = match new_cache(model, all_at_once.min(DEFAULT_CACHE_TOKENS).max(longest)) {
        Err(error) if longest > DEFAULT_CACHE_TOKENS => error,
        cache => return cache,
    };
    for job in jobs.extract_if(.., |job| job.min_cache_tokens() > DEFAULT_CACHE_TOKENS) {
        let needed = job.min_cache_tokens();
        let error = anyhow!("`prompt` and `max_tokens` need a cache of {needed} tokens: {error}");
        results.error(Label::of_line(job.origin), &error)?;
    }
    new_cache(model, DEFAULT_CACHE_TOKENS)
}

fn new_cache(model: &OpenModel<'_>, tokens: usize) -> Result<KvCache> {
    model.new_cache(Capacity::tokens(tokens).page_size(PAGE_SIZE))
}
