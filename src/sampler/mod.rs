//! Draws tokens from logits, for one request or a batch, without sorting the vocabulary.
//!
//! [`Sampler`] is what a server wants: one per request, with its settings and its random stream.
//! [`random_sample`] is the bare operator, for callers who bring their own random numbers. They
//! combine top-k and top-p differently. With probabilities .4 .3 .2 .1, `top_k` 3 and `top_p` .75:
//!
//! | | Rule | Draws with |
//! |---|---|---|
//! | [`Sampler`] | transformers' and vLLM's: top-k, renormalise, then the fewest tokens that hold `top_p` | .571 .429 0 0 |
//! | [`random_sample`] | the lesser of the top k's probability and `top_p`, even if that cuts a token | .533 .400 .067 0 |
//!
//! In both, tokens rank by logit and equal logits by lower index. A token at `-inf` is never drawn,
//! and one at `+inf` wins. A row with a NaN, or with nothing above `-inf`, fails alone. The logits
//! are never modified.
//!
//! Probabilities are summed as integers, in steps of 2⁻⁴⁰ of the best token's. So the same logits,
//! settings and seed give the same token in any batch, with any number of threads and on any
//! instruction set or back end.

mod params;

use candle_core::{Result, Tensor};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

pub use self::params::SamplingParams;
use crate::error::Check;
use crate::ops::random_sample::{self as operator, Fraction};
pub use crate::ops::random_sample::{Draw, NO_TOKEN, random_sample};

/// One request's settings and random stream. A clone replays the stream from where it stands.
#[derive(Clone, Debug)]
pub struct Sampler {
    params: SamplingParams,
    seed: u64,
    /// How many tokens have been drawn.
    position: u64,
}

/// What [`Sampler::sample_batch`] drew for one request.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    token: u32,
}

impl Sample {
    /// The index of the drawn logit.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let mut sampler = Sampler::new(SamplingParams::default().top_k(1), 0)?;
    /// let logits = Tensor::new(&[[0f32, 2., 1.]], &Device::Cpu)?;
    /// for sample in Sampler::sample_batch([&mut sampler], &logits)? {
    ///     assert_eq!(sample?.token(), 1);
    /// }
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn token(&self) -> u32 {
        self.token
    }
}

impl Sampler {
    /// Starts a request.
    ///
    /// # Errors
    /// If a setting is out of range. The error names it.
    ///
    /// ```
    /// use candle_decode::sampler::{Sampler, SamplingParams};
    ///
    /// assert!(Sampler::new(SamplingParams::default().temperature(0.7).top_p(0.9), 42).is_ok());
    /// assert!(Sampler::new(SamplingParams::default().top_p(1.5), 42).is_err());
    /// ```
    pub fn new(params: SamplingParams, seed: u64) -> Result<Self> {
        params.check(Check("Sampler::new"))?;
        Ok(Self { params, seed, position: 0 })
    }

    /// Draws the request's next token from `[V]` or `[1, V]` logits in F32, F16 or BF16.
    ///
    /// # Errors
    /// If the shape or dtype does not fit, or the logits hold a NaN or nothing above `-inf`. The
    /// random stream does not advance then.
    ///
    /// ```
    /// use candle_core::{Device, Tensor};
    /// use candle_decode::sampler::{Sampler, SamplingParams};
    ///
    /// let mut sampler = Sampler::new(SamplingParams::default().top_k(2), 42)?;
    /// let token = sampler.sample(&Tensor::new(&[1f32, 5., 0., 4.], &Device::Cpu)?)?;
    /// assert!(token == 1 || token == 3);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn sample(&mut self, logits: &Tensor) -> Result<u32> {
        let mut rows = Self::sample_rows(Check("Sampler::sample"), &mut [self], logits)?;
        rows.swap_remove(0).map(|sample| sample.token)
    }

    /// Draws the next token of each request from its row of `[B, V]` logits, in one call.
    ///
    /// Each request gets what [`Sampler::sample`] would give it alone, token or error.
    ///
    /// # Errors
    /// The whole call fails, and no stream advances, if the shape or dtype does not fit.
    ///
    /// ```
    /// use candle_core::{Device, Tensor};
    /// use candle_decode::sampler::{Sampler, SamplingParams};
    ///
    /// let greedy = Sampler::new(SamplingParams::default().temperature(0.0), 0)?;
    /// let creative = Sampler::new(SamplingParams::default().min_p(0.05), 7)?;
    /// let mut requests = [greedy, creative];
    /// let logits = Tensor::new(&[[1f32, 2.], [f32::NAN, 0.]], &Device::Cpu)?;
    /// let samples = Sampler::sample_batch(&mut requests, &logits)?;
    /// assert!(samples[0].as_ref().is_ok_and(|sample| sample.token() == 1));
    /// assert!(samples[1].is_err());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn sample_batch<'a>(
        samplers: impl IntoIterator<Item = &'a mut Sampler>,
        logits: &Tensor,
    ) -> Result<Vec<Result<Sample>>> {
        let mut samplers: Vec<_> = samplers.into_iter().collect();
        Self::sample_rows(Check("Sampler::sample_batch"), &mut samplers, logits)
    }

    fn sample_rows(
        check: Check,
        samplers: &mut [&mut Self],
        logits: &Tensor,
    ) -> Result<Vec<Result<Sample>>> {
        let vocabulary = operator::check_logits(check, logits, samplers.len(), "sampler")?;
        if samplers.is_empty() {
            return Ok(Vec::new());
        }
        let selections = samplers.iter().map(|s| s.params.selection(s.uniform(), vocabulary));
        let tokens = operator::select(logits, selections.collect())?;
        let tokens = match tokens.rank() {
            0 => vec![tokens.to_scalar()?],
            _ => tokens.to_vec1()?,
        };
        let rows = samplers.iter_mut().zip(tokens).enumerate().map(|(row, (sampler, token))| {
            if token == NO_TOKEN {
                let found = format_args!("holds a NaN or only -inf in row {row}");
                return Err(check.refusal("logits", found, "a token that can be drawn"));
            }
            sampler.position += 1;
            Ok(Sample { token })
        });
        Ok(rows.collect())
    }

    /// The random number for the next token: the first word of the ChaCha8 stream that the position
    /// numbers, keyed by the seed. It depends on nothing else, and must not change between versions.
    fn uniform(&self) -> Fraction {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&self.seed.to_le_bytes());
        let mut generator = ChaCha8Rng::from_seed(key);
        generator.set_stream(self.position);
        Fraction::from_random_bits(generator.next_u32())
    }
}
