//! A small server's calls: a step with attention, sampling, and a compaction.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::Rope;
use candle_decode::kv_cache::{CacheConfig, Capacity, Draft, KvCache, LayerShape, SequenceId};
use candle_decode::nn::Attention;
use candle_decode::sampler::{Sample, Sampler};

use crate::support::data::normal;
use crate::support::rows::bits;
use crate::support::sampling::{all, plain};

const HEAD_DIM: usize = 64;
const WINDOW: usize = 20;
const PAST: usize = 5;
/// The first sequence's new tokens, all but one of which count as drafts. They are enough for a
/// prefill, so that on tensor cores a step takes both kernels.
const NEW: usize = 9;

/// What servers only read, and may share.
pub struct Model {
    /// The second layer has a window, so the two lie in different groups of the cache.
    layers: [Attention; 2],
    /// Two query heads, a key and a value for each token of the step.
    projected: Tensor,
}

impl Model {
    pub fn new(device: &Device) -> Result<Self> {
        let frequencies = Vec::from_iter((0..HEAD_DIM / 2).map(|pair| 0.8f32.powi(pair as i32)));
        let rope = Rope::halves_from_frequencies(&frequencies, 32, device)?;
        // With RoPE, the append is fused with the rotation. Without it, it is a scatter.
        let layers = [Attention::new(0).rope(rope), Attention::new(1).sliding_window(WINDOW)];
        Ok(Self { layers, projected: normal((NEW + 1, 4, HEAD_DIM), DType::F16, 1, device)? })
    }
}

pub struct Server<'a> {
    model: &'a Model,
    cache: KvCache,
    sequences: Vec<SequenceId>,
    samplers: Vec<Sampler>,
    logits: Option<Tensor>,
    samples: Vec<Sample>,
}

/// All that a user can see of a [`Server`].
#[derive(Debug, PartialEq)]
pub struct State {
    lengths: Vec<usize>,
    free_tokens: usize,
    keys_and_values: Vec<Vec<u64>>,
    logits: Option<Vec<u64>>,
    outputs: Vec<Vec<u32>>,
    samples: Vec<Sample>,
}

pub type Call = fn(&mut Server<'_>) -> Result<()>;

/// The calls of one round of speculative decoding, with their names.
pub const CALLS: [(&str, Call); 4] = [
    ("the step", |server| server.step()),
    ("sampling", |server| server.sample()),
    ("a fork", |server| server.fork()),
    ("the compaction", |server| server.compact()),
];

impl<'a> Server<'a> {
    /// A server with two sequences that share a page, which a step has to copy.
    pub fn new(model: &'a Model, seed: u64) -> Result<Self> {
        let device = model.projected.device();
        let shape = LayerShape::new(1, HEAD_DIM);
        let capacity = Capacity::tokens(128).page_size(16);
        let config = CacheConfig::new([shape, shape.window(WINDOW)], DType::F16, capacity);
        let mut cache = KvCache::new(&config, device)?;
        let first = cache.add_sequence()?;
        let mut step = cache.begin_step(&[(first, PAST)])?;
        let past = normal((PAST, 1, HEAD_DIM), DType::F16, 2 + seed, device)?;
        (0..model.layers.len()).try_for_each(|layer| step.append(layer, &past, &past))?;
        step.commit()?;
        let sequences = vec![first, cache.fork(first)?];
        let params = plain().top_p(0.9).repetition_penalty(1.2).logprobs(2);
        let sampler = Sampler::new(params, seed)?.with_prompt(&[1, 2, 3]);
        let samplers = vec![sampler.fork(seed + 100), sampler];
        Ok(Self { model, cache, sequences, samplers, logits: None, samples: Vec::new() })
    }

    /// The state after all of [`CALLS`].
    pub fn run(mut self) -> Result<State> {
        CALLS.iter().try_for_each(|(_, call)| call(&mut self))?;
        self.state()
    }

    fn step(&mut self) -> Result<()> {
        let mut step =
            self.cache.begin_step(&[(self.sequences[0], NEW), (self.sequences[1], 1)])?;
        let heads = |start, count| self.model.projected.narrow(1, start, count);
        let mut x = heads(0, 2)?;
        for layer in &self.model.layers {
            x = layer.forward(&x, &heads(2, 1)?, &heads(3, 1)?, &mut step)?;
        }
        step.commit()?;
        self.logits = Some(x.flatten_from(1)?.narrow(0, NEW - 1, 2)?);
        Ok(())
    }

    fn sample(&mut self) -> Result<()> {
        let logits = self.logits.as_ref().expect("a step comes first");
        self.samples = all(Sampler::sample_batch(&mut self.samplers, logits))?;
        Ok(())
    }

    /// Shares the drafts' page, so that the compaction has to copy it.
    fn fork(&mut self) -> Result<()> {
        self.sequences.push(self.cache.fork(self.sequences[0])?);
        Ok(())
    }

    /// Making these moves twice would give other keys than making them once.
    fn compact(&mut self) -> Result<()> {
        let draft = Draft { length: PAST + NEW, drafted: NEW - 1, accepted: &[2, 0, 5] };
        Ok(self.cache.keep_accepted(&[(self.sequences[0], draft)])?)
    }

    pub fn state(&self) -> Result<State> {
        let mut lengths = Vec::new();
        let mut keys_and_values = Vec::new();
        for &sequence in &self.sequences {
            lengths.push(self.cache.length(sequence)?);
            for layer in 0..self.model.layers.len() {
                let (keys, values) = self.cache.read(layer, sequence)?;
                keys_and_values.extend([bits(&keys)?, bits(&values)?]);
            }
        }
        Ok(State {
            lengths,
            free_tokens: self.cache.free_tokens(),
            keys_and_values,
            logits: self.logits.as_ref().map(bits).transpose()?,
            outputs: self.samplers.iter().map(|sampler| sampler.output().to_vec()).collect(),
            samples: self.samples.clone(),
        })
    }
}
