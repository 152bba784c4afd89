//! A request's settings in plain loops, and what the sampler's tests share.

use candle_core::Result;
use candle_decode::sampler::{Sample, Sampler, SamplingParams, Verdict};
use rand::{Rng, RngCore, SeedableRng, rngs::SmallRng};
use rand_chacha::ChaCha8Rng;

pub fn plain() -> SamplingParams {
    SamplingParams::default()
}

/// The random number of a plain draw at one position of a seed's output.
pub fn uniform(seed: u64, position: usize) -> f64 {
    let key: [u8; 32] = [seed.to_le_bytes(), [0; 8], [0; 8], [0; 8]].concat().try_into().unwrap();
    let mut generator = ChaCha8Rng::from_seed(key);
    generator.set_stream(position as u64);
    (f64::from(generator.next_u32()) + 1.0) / 2f64.powi(32)
}

/// Pearson's statistic, which is infinite if a token without probability was drawn.
pub fn chi_square(counts: &[f64], weights: &[f64]) -> f64 {
    let scale = counts.iter().sum::<f64>() / weights.iter().sum::<f64>();
    let terms =
        counts.iter().zip(weights).filter(|(count, weight)| **count > 0.0 || **weight > 0.0);
    terms.map(|(count, weight)| (count - weight * scale).powi(2) / (weight * scale)).sum()
}

/// The outcomes of a batch in which every request must succeed.
pub fn all<T>(batch: Result<Vec<Result<T>>>) -> Result<Vec<T>> {
    batch?.into_iter().collect()
}

pub fn tokens_of(verdict: &Verdict) -> Vec<u32> {
    verdict.samples().iter().map(Sample::token).collect()
}

/// Allows three tokens in four.
pub fn random_mask(vocabulary: usize, rng: &mut SmallRng) -> Vec<u32> {
    (0..vocabulary.div_ceil(32)).map(|_| rng.random::<u32>() | rng.random::<u32>()).collect()
}

/// What changes the logits before the draw.
#[derive(Clone, Debug, Default)]
pub struct Processors {
    pub repetition: Option<f32>,
    pub frequency: f32,
    pub presence: f32,
    pub bias: Vec<(u32, f32)>,
    pub banned: Vec<u32>,
    pub vocabulary: Option<usize>,
    pub prompt: Vec<u32>,
}

impl Processors {
    pub fn sampler(&self, params: SamplingParams, seed: u64) -> Result<Sampler> {
        let mut params = params
            .repetition_penalty(self.repetition.unwrap_or(1.0))
            .frequency_penalty(self.frequency)
            .presence_penalty(self.presence)
            .logit_bias(self.bias.iter().copied())
            .banned_tokens(self.banned.iter().copied());
        if let Some(vocabulary) = self.vocabulary {
            params = params.vocabulary(vocabulary);
        }
        Ok(Sampler::new(params, seed)?.with_prompt(&self.prompt))
    }

    /// In vLLM's order, and in f32 as there, since rounding decides which logits tie.
    pub fn apply(&self, logits: &[f64], output: &[u32], mask: Option<&[u32]>) -> Vec<f64> {
        let real = &logits[..self.vocabulary.unwrap_or(logits.len())];
        let mut logits: Vec<_> = real.iter().map(|&logit| logit as f32).collect();
        let mut seen = vec![false; logits.len()];
        for &token in
            self.prompt.iter().chain(output).filter(|&&token| (token as usize) < logits.len())
        {
            seen[token as usize] = true;
        }
        self.banned.iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
        self.bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
        for (token, logit) in logits.iter_mut().enumerate() {
            if mask.is_some_and(|mask| mask[token / 32] >> (token % 32) & 1 == 0) {
                *logit = f32::NEG_INFINITY;
            }
            if let Some(penalty) = self.repetition.filter(|_| seen[token]) {
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
            let count = output.iter().filter(|&&drawn| drawn as usize == token).count() as f32;
            *logit -= self.frequency * count;
            *logit -= self.presence * count.min(1.0);
        }
        logits.into_iter().map(f64::from).collect()
    }
}
