//! The scheduler on the examples' model, beside itself without shared prefixes, beside candle-transformers, and
//! beside the `batch` program that `BASELINE_BATCH` names. All must give the same tokens. End tokens are banned, so
//! that every answer has its full length.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device};
use candle_decode::kv_cache::Capacity;
use candle_decode::sampler::{Sample, SamplingParams};
use candle_decode::scheduler::{Request, Scheduler, SchedulerConfig};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::common::chat::Chat;
use crate::common::config::Config;
use crate::common::decoder::Decoder;
use crate::common::engine::Engine;
use crate::common::files::ModelFiles;
use crate::stock::Stock;
use crate::{ROUNDS, median};

/// The default of `batch`.
const CACHE_TOKENS: usize = 16_384;

/// A prompt, and the length of its answer.
type Job = (Vec<u32>, usize);
/// The seconds that some jobs took, and their answers.
type Served = (f64, Vec<Vec<u32>>);

struct Workload {
    name: &'static str,
    /// These are served before the clock starts.
    earlier: Vec<Job>,
    jobs: Vec<Job>,
    /// candle-transformers would take many minutes for the long prompts.
    is_short: bool,
}

/// The prompts are whole words, so that a program which reads text finds the same tokens in them.
fn workloads(tokenizer: &Tokenizer) -> [Workload; 3] {
    let is_word = |token: &u32| {
        let piece = tokenizer.decode(&[*token], false).unwrap_or_default();
        piece.strip_prefix(' ').is_some_and(|word| {
            word.len() > 3 && word.bytes().all(|byte| byte.is_ascii_lowercase())
        })
    };
    let words = Vec::from_iter((0..10_000).filter(is_word));
    let text = |length, seed: usize| {
        Vec::from_iter((0..length).map(|at: usize| words[(at * at + 31 * seed) % words.len()]))
    };
    let chats = (1..=32).map(|chat| ([text(1000, 0), text(16, chat)].concat(), 32));
    let mixed = (0..16).map(|index| (text(8 + 6 * index, index), 16 + 3 * (index * 7 % 16)));
    [
        Workload {
            name: "32 chats with one system prompt",
            earlier: Vec::new(),
            jobs: chats.collect(),
            is_short: false,
        },
        Workload {
            name: "The first token of a second turn",
            earlier: vec![(text(2000, 0), 1)],
            jobs: vec![([text(2000, 0), text(32, 1)].concat(), 1)],
            is_short: false,
        },
        Workload {
            name: "16 requests of mixed lengths",
            earlier: Vec::new(),
            jobs: mixed.collect(),
            is_short: true,
        },
    ]
}

/// With `shares` false, each request has a cache key of its own.
fn serve(
    model: &Decoder,
    config: &Config,
    banned: &[u32],
    workload: &Workload,
    shares: bool,
) -> Result<Served> {
    let cache = model.new_cache(Capacity::tokens(CACHE_TOKENS))?;
    let scheduler = Scheduler::new(cache, SchedulerConfig::new(config.vocab_size))?;
    let mut engine = Engine { scheduler, runner: model.runner(), drafter: None };
    let greedy = SamplingParams::default().temperature(0.0).banned_tokens(banned.iter().copied());
    let mut key = 0usize;
    let mut time = |jobs: &[Job]| {
        let start = Instant::now();
        for (prompt, max_tokens) in jobs {
            key += usize::from(!shares);
            let request = Request::new(prompt.clone()).sampling(greedy.clone());
            engine
                .scheduler
                .submit(&request.max_tokens(*max_tokens).cache_key(key.to_le_bytes()))?;
        }
        let mut answers = BTreeMap::<_, Vec<u32>>::new();
        while !engine.scheduler.is_idle() {
            for output in engine.step()? {
                answers
                    .entry(output.answer)
                    .or_default()
                    .extend(output.samples.iter().map(Sample::token));
            }
        }
        anyhow::Ok((start.elapsed().as_secs_f64(), answers.into_values().collect()))
    };
    time(&workload.earlier)?;
    time(&workload.jobs)
}

/// Takes the time from the program's own totals, which leave out loading the model.
fn serve_with_program(program: &OsStr, model: &str, chat: &Chat, jobs: &[Job]) -> Result<Served> {
    let mut lines = String::new();
    for (id, (prompt, max_tokens)) in jobs.iter().enumerate() {
        let prompt = chat.tokenizer.decode(prompt, false).map_err(Error::msg)?;
        let line = json!({
            "id": id, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "banned_tokens": chat.end_tokens,
        });
        lines += &format!("{line}\n");
    }
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, lines)?;
    let flags = ["--model", model, "--device", "cpu", "--raw", "--requests"];
    let output = Command::new(program).args(flags).arg(file.path()).output()?;
    let totals = String::from_utf8(output.stderr)?;
    let seconds = totals.split_once("new tokens in ").and_then(|(_, rest)| rest.split(' ').next());
    let seconds =
        seconds.with_context(|| format!("the baseline printed no time: {totals}"))?.parse()?;

    let mut answers = vec![Vec::new(); jobs.len()];
    for line in String::from_utf8(output.stdout)?.lines() {
        let mut result: Value = serde_json::from_str(line)?;
        let id: usize = serde_json::from_value(result["id"].take())?;
        answers[id] = serde_json::from_value(result["tokens"].take())?;
    }
    Ok((seconds, answers))
}

fn serve_one_by_one(stock: &Stock, banned: &[u32], jobs: &[Job]) -> Result<Served> {
    let start = Instant::now();
    let answers = jobs.iter().map(|(prompt, max_tokens)| stock.answer(prompt, *max_tokens, banned));
    let answers = answers.collect::<Result<_>>()?;
    Ok((start.elapsed().as_secs_f64(), answers))
}

pub fn run(name: &str, files: &ModelFiles) -> Result<()> {
    let config = Config::load(files)?;
    let chat = Chat::load(files, &config)?;
    let model = Decoder::load(&config, &files.weights(DType::F32, &Device::Cpu)?)?;
    let stock = Stock::load(files)?;
    let baseline = std::env::var_os("BASELINE_BATCH");

    println!("| Seconds, f32 | Ours | Without sharing | Baseline `batch` | candle-transformers |");
    println!("|---|--:|--:|--:|--:|");
    for workload in workloads(&chat.tokenizer) {
        let mut ours = Vec::new();
        let mut peers: [Vec<f64>; 3] = Default::default();
        for round in 0..ROUNDS {
            let (seconds, expected) = serve(&model, &config, &chat.end_tokens, &workload, true)?;
            ours.push(seconds);
            // Without sharing, the long prompts take minutes, so they get one round.
            if round > 0 && !workload.is_short {
                continue;
            }
            let served = [
                Some(serve(&model, &config, &chat.end_tokens, &workload, false)),
                baseline
                    .as_ref()
                    .map(|program| serve_with_program(program, name, &chat, &workload.jobs)),
                workload
                    .is_short
                    .then(|| serve_one_by_one(&stock, &chat.end_tokens, &workload.jobs)),
            ];
            for (times, served) in peers.iter_mut().zip(served) {
                let Some((seconds, answers)) = served.transpose()? else { continue };
                ensure!(answers == expected, "{}: {answers:?} is not {expected:?}", workload.name);
                times.push(seconds);
            }
        }
        let ours = median(ours);
        let cells = peers.map(|times| match median(times) {
            seconds if seconds.is_nan() => String::new(),
            seconds => format!("{seconds:.2} (**{:.2}×**)", seconds / ours),
        });
        println!("| {} | {ours:.2} | {} |", workload.name, cells.join(" | "));
    }
    Ok(())
}
