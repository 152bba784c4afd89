//! The scheduler's own work in a decode step: its whole step, less the same step made by hand from the cache's
//! begin and commit and the sampler. The model's part is outside the clock.

use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape, SequenceId, Step};
use candle_decode::sampler::{Sampler, SamplingParams};
use candle_decode::scheduler::{Request, Scheduler, SchedulerConfig};

const VOCABULARY: usize = 8;
/// A multiple of the page size, so that every sequence fills as many pages as it would on average.
const STEPS: usize = 64;
const ROUNDS: usize = 9;

#[derive(Clone, Copy)]
struct Load {
    running: usize,
    waiting: usize,
    history: usize,
    /// Whether one request ends, and another starts, in every step.
    turns_over: bool,
    /// Whether the queue waits for pages, and not for places. Each sequence then lies in one large page.
    is_full: bool,
}

impl Load {
    /// The sequences differ in length, so that they fill their pages in different steps.
    fn length(&self, index: usize) -> usize {
        self.history + index % 32
    }

    fn cache(&self) -> Result<KvCache> {
        let longest = self.history + 128 + ROUNDS * STEPS;
        let capacity = Capacity::tokens(self.running * longest);
        let capacity = if self.is_full { capacity.page_size(longest) } else { capacity };
        KvCache::new(&CacheConfig::new([LayerShape::new(1, 2)], DType::F16, capacity), &Device::Cpu)
    }
}

fn greedy() -> SamplingParams {
    SamplingParams::default().temperature(0.0)
}

/// Stands for a model. Returns its logits, and the time that it took.
fn forward(step: &mut Step<'_>) -> Result<(Tensor, Duration)> {
    let start = Instant::now();
    let tokens = step.sequences().last().map_or(0, |last| last.tokens.end);
    let keys = Tensor::zeros((tokens, 1, 2), DType::F16, &Device::Cpu)?;
    step.append(0, &keys, &keys)?;
    let logits = Tensor::zeros((step.sequences().len(), VOCABULARY), DType::F32, &Device::Cpu)?;
    Ok((logits, start.elapsed()))
}

struct Scheduled {
    scheduler: Scheduler,
    load: Load,
    submitted: usize,
}

impl Scheduled {
    fn new(load: Load) -> Result<Self> {
        let config = SchedulerConfig::new(VOCABULARY)
            .max_running(load.running + usize::from(load.is_full))
            .max_waiting(usize::MAX);
        let scheduler = Scheduler::new(load.cache()?, config.step_tokens(1 << 16))?;
        let mut scheduled = Self { scheduler, load, submitted: 0 };
        (0..load.running + load.waiting).try_for_each(|_| scheduled.submit())?;
        let has_drawn =
            |(index, (_, tokens)): (usize, (_, &[u32]))| tokens.len() > load.length(index);
        while scheduled.scheduler.running().enumerate().filter(|&answer| has_drawn(answer)).count()
            < load.running
        {
            scheduled.step()?;
        }
        Ok(scheduled)
    }

    /// Each request has a key of its own, so none finds a prefix.
    fn submit(&mut self) -> Result<()> {
        let request = Request::new(vec![1; self.load.length(self.submitted)]).sampling(greedy());
        self.scheduler.submit(&request.cache_key(self.submitted.to_le_bytes()))?;
        self.submitted += 1;
        Ok(())
    }

    fn step(&mut self) -> Result<Duration> {
        let start = Instant::now();
        let mut batch = self.scheduler.next_batch()?.expect("no request ends");
        let (logits, in_model) = forward(batch.inputs().1)?;
        batch.finish(&logits)?;
        Ok(start.elapsed() - in_model)
    }

    fn step_under_load(&mut self) -> Result<Duration> {
        let start = Instant::now();
        if self.load.turns_over {
            let (oldest, _) = self.scheduler.running().next().expect("no request ends");
            self.scheduler.cancel_answer(oldest);
            self.submit()?;
        }
        Ok(start.elapsed() + self.step()?)
    }
}

struct ByHand {
    cache: KvCache,
    new_tokens: Vec<(SequenceId, usize)>,
    samplers: Vec<Sampler>,
}

impl ByHand {
    fn new(load: Load) -> Result<Self> {
        let mut cache = load.cache()?;
        let prompts =
            (0..load.running).map(|index| Ok((cache.add_sequence()?, load.length(index))));
        let new_tokens = prompts.collect::<Result<_>>()?;
        let mut by_hand =
            Self { cache, new_tokens, samplers: vec![Sampler::new(greedy(), 0)?; load.running] };
        by_hand.step()?;
        by_hand.new_tokens.iter_mut().for_each(|(_, new)| *new = 1);
        Ok(by_hand)
    }

    fn step(&mut self) -> Result<Duration> {
        let start = Instant::now();
        let mut step = self.cache.begin_step(&self.new_tokens)?;
        let (logits, in_model) = forward(&mut step)?;
        Sampler::sample_batch(&mut self.samplers, &logits)?;
        step.commit()?;
        Ok(start.elapsed() - in_model)
    }
}

/// The mean microseconds of a step, in the median round.
fn microseconds(mut rounds: [Duration; ROUNDS]) -> f64 {
    rounds.sort_unstable();
    1e6 * rounds[ROUNDS / 2].as_secs_f64() / STEPS as f64
}

fn main() -> Result<()> {
    let usual =
        Load { running: 256, waiting: 1000, history: 500, turns_over: false, is_full: false };
    println!(
        "| µs for a decode step | With the scheduler | By hand | Its own work |\n|---|--:|--:|--:|"
    );
    for (name, load) in [
        ("256 running, 1,000 waiting, from 500 tokens on", usual),
        ("Ten times as many waiting", Load { waiting: 10_000, ..usual }),
        ("Ten times the history", Load { history: 5000, ..usual }),
        ("Ten times as many running", Load { running: 2560, ..usual }),
        ("A full cache", Load { is_full: true, ..usual }),
        ("A request leaves and one starts in every step", Load { turns_over: true, ..usual }),
    ] {
        let mut scheduled = Scheduled::new(load)?;
        let mut by_hand = ByHand::new(load)?;
        let mut rounds = [[Duration::ZERO; ROUNDS]; 2];
        for round in (0..ROUNDS * STEPS).map(|step| step / STEPS) {
            rounds[0][round] += scheduled.step_under_load()?;
            rounds[1][round] += by_hand.step()?;
        }
        let stats = scheduled.scheduler.stats();
        assert_eq!(
            (stats.running, stats.waiting, stats.preemptions),
            (load.running, load.waiting, 0)
        );
        let [whole, plain] = rounds.map(microseconds);
        println!("| {name} | {whole:.0} | {plain:.0} | **{:.0}** |", whole - plain);
    }
    Ok(())
}
