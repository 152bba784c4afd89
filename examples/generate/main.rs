//! Answers a prompt with a Llama that runs on candle-decode.
//!
//! ```text
//! cargo run --release --example generate -- --prompt "Why is the sky blue?"
//! ```

#[path = "../common/mod.rs"]
mod common;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use candle_core::DType;
use candle_decode::kv_cache::Capacity;
use candle_decode::sampler::{Sampler, SamplingParams};
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;

use common::chat::Chat;
use common::config::Config;
use common::device::{self, DeviceName};
use common::files::{DEFAULT_MODEL, ModelFiles};
use common::llama::Llama;

/// Answers a prompt with a Llama that runs on candle-decode.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    /// The text to answer
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// A Hugging Face model ID, or a folder
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// Of the weights and the cache. candle's CPU products are fastest in f32
    #[arg(long, default_value = "f32")]
    #[arg(value_parser = PossibleValuesParser::new(["f32", "bf16", "f16"]).try_map(|name| name.parse::<DType>()))]
    dtype: DType,
    /// By default, the best one that is compiled in and present
    #[arg(long)]
    device: Option<DeviceName>,
    /// Stop after this many new tokens
    #[arg(long, default_value_t = 256)]
    max_tokens: usize,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.6)]
    temperature: f32,
    /// Draw from this many of the likeliest tokens; 0 is all
    #[arg(long, default_value_t = 0)]
    top_k: usize,
    /// Draw from the fewest tokens that hold this much probability
    #[arg(long, default_value_t = 1.0)]
    top_p: f32,
    /// The same seed and settings give the same answer
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Continue the prompt as it stands, without the chat template
    #[arg(long)]
    raw: bool,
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
    #[serde(skip)]
    decode_steps: usize,
}

fn main() -> ExitCode {
    match generate(&Args::parse(), &mut std::io::stdout().lock()) {
        Ok(report) => {
            let rate = |tokens: usize, seconds: f64| {
                if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 }
            };
            eprintln!(
                "prefill: {} tokens, {:.1} tokens/s; decode: {} tokens, {:.1} tokens/s",
                report.prompt_tokens,
                rate(report.prompt_tokens, report.prefill_seconds),
                report.decode_steps,
                rate(report.decode_steps, report.decode_seconds),
            );
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", one_line(&error));
            ExitCode::FAILURE
        }
    }
}

/// The causes of an error, without the backtraces that candle appends under `RUST_BACKTRACE`.
fn one_line(error: &Error) -> String {
    let causes =
        error.chain().map(|cause| cause.to_string().lines().next().unwrap_or("").to_owned());
    causes.collect::<Vec<_>>().join(": ")
}

fn generate(args: &Args, out: &mut impl Write) -> Result<Report> {
    // Whatever can be refused is checked before the weights are fetched.
    ensure!(!args.prompt.is_empty(), "the prompt is empty");
    let params =
        SamplingParams::default().temperature(args.temperature).top_k(args.top_k).top_p(args.top_p);
    let mut sampler = Sampler::new(params, args.seed)?;
    let device = device::open(args.device)?;
    let files = ModelFiles::new(&args.model)?;
    let config = Config::load(&files)?;
    let chat = Chat::load(&files, &config)?;
    let prompt = chat.encode(&args.prompt, args.raw)?;
    let (length, context) = (prompt.len(), config.max_position_embeddings);
    ensure!(
        length <= context,
        "the prompt has {length} tokens, more than the model's context of {context}"
    );

    let model = Llama::load(&config, &files.weights(args.dtype, &device)?)
        .context("cannot load the weights")?;
    // The last new token is never fed back, so it needs no room.
    let max_tokens = args.max_tokens.min(context - length + 1);
    let mut cache = model.new_cache(Capacity::dense(1, length + max_tokens.saturating_sub(1)))?;
    let sequence = cache.add_sequence()?;

    let mut report = Report { prompt_tokens: length, ..Report::default() };
    // The stream holds back a token that ends inside a character.
    let (mut stream, mut streamed) = (chat.tokenizer.decode_stream(true), String::new());
    while report.tokens.len() < max_tokens {
        let start = Instant::now();
        let input = report.tokens.last().map_or(&prompt[..], std::slice::from_ref);
        let token = sampler.sample(&model.feed(&mut cache, sequence, input)?)?;
        if report.tokens.is_empty() {
            report.prefill_seconds = start.elapsed().as_secs_f64();
        } else {
            report.decode_seconds += start.elapsed().as_secs_f64();
            report.decode_steps += 1;
        }
        if chat.end_tokens.contains(&token) {
            break;
        }
        report.tokens.push(token);
        if !args.json
            && let Some(piece) = stream.step(token).map_err(Error::msg)?
        {
            write!(out, "{piece}")?;
            out.flush()?;
            streamed += &piece;
        }
    }

    report.text = chat.tokenizer.decode(&report.tokens, true).map_err(Error::msg)?;
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        writeln!(out, "{}", report.text.strip_prefix(&streamed).unwrap_or_default())?;
    }
    Ok(report)
}
