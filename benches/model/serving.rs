//! The scheduler on a real model, beside itself without shared prefixes, and beside candle-transformers. All must
//! give the same tokens. End tokens are banned, so that every answer has its full length.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_decode::sampler::Sample;
use candle_decode_models::{Checkpoint, DeviceName, Engine, Model, ModelOptions, Prompt};
use serde_json::json;
use tokenizers::Tokenizer;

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

/// The prompts are made of whole words.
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
fn serve(model: &Model, workload: &Workload, shares: bool) -> Result<Served> {
    let mut engine = Engine::new(model, model.new_cache(CACHE_TOKENS)?)?;
    let mut key = 0usize;
    let mut time = |jobs: &[Job]| {
        let start = Instant::now();
        for (prompt, max_tokens) in jobs {
            key += usize::from(!shares);
            let greedy = json!({"temperature": 0, "max_tokens": max_tokens, "banned_tokens": model.end_tokens()});
            let job =
                model.job(&Prompt::Tokens(prompt.clone()), &serde_json::from_value(greedy)?)?;
            engine.submit(&job.cache_key(key.to_le_bytes()))?;
        }
        let mut answers = BTreeMap::<_, Vec<u32>>::new();
        while !engine.is_idle() {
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

fn serve_one_by_one(stock: &Stock, banned: &[u32], jobs: &[Job]) -> Result<Served> {
    let start = Instant::now();
    let answers = jobs.iter().map(|(prompt, max_tokens)| stock.answer(prompt, *max_tokens, banned));
    let answers = answers.collect::<Result<_>>()?;
    Ok((start.elapsed().as_secs_f64(), answers))
}

pub fn run(name: &str, files: &Checkpoint) -> Result<()> {
    let mut options = ModelOptions::new(name);
    options.dtype = Some(DType::F32);
    options.device = Some(DeviceName::Cpu);
    let model = Model::open(&options)?;
    let stock = Stock::load(files)?;

    println!("| Seconds, f32 | Ours | Without sharing | candle-transformers |\n|---|--:|--:|--:|");
    for workload in workloads(model.tokenizer()) {
        let mut ours = Vec::new();
        let mut peers: [Vec<f64>; 2] = Default::default();
        for round in 0..ROUNDS {
            let (seconds, expected) = serve(&model, &workload, true)?;
            ours.push(seconds);
            // Without sharing, the long prompts take minutes, so they get one round.
            if round > 0 && !workload.is_short {
                continue;
            }
            let served = [
                Some(serve(&model, &workload, false)),
                workload
                    .is_short
                    .then(|| serve_one_by_one(&stock, model.end_tokens(), &workload.jobs)),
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
