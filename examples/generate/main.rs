//! Answers a prompt with a Llama that runs on candle-decode.
//!
//! ```text
//! cargo run --release --example generate -- --prompt "Why is the sky blue?"
//! ```

#[path = "../common/mod.rs"]
mod common;
mod lookup;
mod stream;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Error, Result};
use candle_decode::graph::GraphRunner;
use candle_decode::kv_cache::{Capacity, Draft, KvCache, SequenceId};
use candle_decode::sampler::{Proposal, Sampler, Verdict};
use clap::Parser;
use serde::Serialize;

use common::llama::Llama;
use common::options::{ModelOptions, finish, per_second};
use common::settings::{DEFAULT_MAX_TOKENS, Settings, logprobs};

/// Answers a prompt with a Llama that runs on candle-decode.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    /// The text to answer
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    settings: Settings,
    /// Guess several tokens, and check them in one forward pass
    #[arg(long)]
    draft: Option<Drafter>,
    /// Print one line of JSON in place of the streamed text
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Drafter {
    /// From n-grams of the prompt and the answer
    Lookup,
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
    finish(generate(&Args::parse(), &mut std::io::stdout().lock()))
}

struct Decoder<'a> {
    model: &'a Llama,
    runner: GraphRunner<'a>,
    cache: KvCache,
    sequence: SequenceId,
    sampler: Sampler,
}

impl Decoder<'_> {
    /// Feeds the last token of `text`, and drafts up to `depth` tokens beyond it. Returns how many it
    /// drafted, and the verdict on them.
    fn step(&mut self, text: &[u32], depth: usize) -> Result<(usize, Verdict)> {
        let (tree, drafts) =
            if depth > 0 { lookup::draft(text, depth)? } else { Default::default() };
        let tokens = [&text[text.len() - 1..], &drafts].concat();
        let mut step = self.cache.begin_draft_step(&[(self.sequence, tokens.len(), &tree)])?;
        let logits = match tree.is_empty() {
            true => self.runner.forward(&tokens, &mut step)?,
            false => {
                self.model.forward(&tokens, &Vec::from_iter(0..tokens.len() as u32), &mut step)?
            }
        };
        step.commit()?;
        let verdict = self.sampler.verify(Proposal::new(&tree, &drafts), &logits)?;
        let draft = Draft {
            length: text.len() + tree.len(),
            drafted: tree.len(),
            accepted: verdict.accepted(),
        };
        self.cache.keep_accepted(&[(self.sequence, draft)])?;
        Ok((tree.len(), verdict))
    }
}

fn generate(args: &Args, out: &mut impl Write) -> Result<Report> {
    let opened = args.model.open()?;
    let ((mut text, room), chat) = (opened.encode(&args.prompt)?, &opened.chat);
    let sampler = args.settings.sampler(&text, chat.vocabulary)?;
    let max_tokens = args.settings.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS).min(room);
    let cache_tokens = (text.len() + lookup::MOST_DRAFTS).saturating_add(max_tokens);
    let model = opened.load(cache_tokens)?;
    let mut cache = model.new_cache(Capacity::tokens(cache_tokens))?;
    let (sequence, runner) = (cache.add_sequence()?, opened.runner(&model));
    let mut decoder = Decoder { model: &model, runner, cache, sequence, sampler };

    let mut report = Report { prompt_tokens: text.len(), ..Report::default() };
    let mut stream = stream::TextStream::new(&chat.tokenizer);
    let mut streamed = String::new();
    let mut ended = false;
    while !ended && report.tokens.len() < max_tokens {
        let start = Instant::now();
        let mut samples;
        if report.tokens.is_empty() {
            let logits = decoder.model.feed(&mut decoder.cache, decoder.sequence, &text)?;
            samples = vec![Sampler::sample_batch([&mut decoder.sampler], &logits)?.remove(0)?];
            report.prefill_seconds = start.elapsed().as_secs_f64();
        } else {
            let depth =
                args.draft.map_or(0, |Drafter::Lookup| max_tokens - report.tokens.len() - 1);
            let (drafted, verdict) = decoder.step(&text, depth)?;
            samples = verdict.samples().to_vec();
            report.decode_seconds += start.elapsed().as_secs_f64();
            report.drafted += drafted;
            report.accepted += verdict.accepted().len();
        }
        report.forward_passes += 1;
        if let Some(end) =
            samples.iter().position(|sample| chat.end_tokens.contains(&sample.token()))
        {
            samples.truncate(end);
            ended = true;
        }
        report.decoded = report.tokens.len() + samples.len() + usize::from(ended) - 1;
        report.logprobs.extend(logprobs(&samples));
        for token in samples.iter().map(|sample| sample.token()) {
            text.push(token);
            report.tokens.push(token);
            if !args.json
                && let Some(piece) = stream.push(token)?
            {
                write!(out, "{piece}")?;
                out.flush()?;
                streamed += &piece;
            }
        }
    }

    report.replayed_passes = decoder.runner.replayed_passes();
    report.text = chat.tokenizer.decode(&report.tokens, true).map_err(Error::msg)?;
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        writeln!(out, "{}", report.text.strip_prefix(&streamed).unwrap_or_default())?;
    }
    Ok(report)
}
