//! A request's sampling settings.

use candle_core::Result;

use crate::error::Check;
use crate::ops::random_sample::{Fraction, Rule, Selection};

/// How a request's tokens are drawn. The default samples from the model's own distribution.
///
/// The settings apply as in transformers and vLLM: temperature, top-k, top-p over what top-k kept,
/// then min-p. [`Sampler::new`](super::Sampler::new) checks their ranges.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 }
    }
}

impl SamplingParams {
    /// Divides the logits by this finite value. 0 is greedy, and the default is 1.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let mut sampler = Sampler::new(SamplingParams::default().temperature(0.0), 0)?;
    /// let logits = Tensor::new(&[0.3f32, 0.6, 0.1], &Device::Cpu)?.log()?;
    /// assert_eq!(sampler.sample(&logits)?, 1);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.temperature = temperature;
        self
    }

    /// Keeps this many of the best tokens. The default, 0, keeps all.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let mut sampler = Sampler::new(SamplingParams::default().top_k(1), 0)?;
    /// let logits = Tensor::new(&[0.3f32, 0.6, 0.1], &Device::Cpu)?.log()?;
    /// assert_eq!(sampler.sample(&logits)?, 1);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn top_k(mut self, top_k: usize) -> Self {
        self.top_k = top_k;
        self
    }

    /// Keeps the fewest best tokens that hold this much probability, and at least one. From 0 to
    /// the default, 1.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let mut sampler = Sampler::new(SamplingParams::default().top_p(0.5), 0)?;
    /// let logits = Tensor::new(&[0.3f32, 0.6, 0.1], &Device::Cpu)?.log()?;
    /// assert_eq!(sampler.sample(&logits)?, 1);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn top_p(mut self, top_p: f32) -> Self {
        self.top_p = top_p;
        self
    }

    /// Keeps the tokens that are at least this likely, relative to the best. From the default, 0,
    /// to 1.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let mut sampler = Sampler::new(SamplingParams::default().min_p(0.7), 0)?;
    /// let logits = Tensor::new(&[0.3f32, 0.6, 0.1], &Device::Cpu)?.log()?;
    /// assert_eq!(sampler.sample(&logits)?, 1);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn min_p(mut self, min_p: f32) -> Self {
        self.min_p = min_p;
        self
    }

    pub(super) fn check(&self, check: Check) -> Result<()> {
        check.non_negative("temperature", self.temperature)?;
        check.fraction("top_p", self.top_p)?;
        check.fraction("min_p", self.min_p)
    }

    pub(super) fn selection(&self, uniform: Fraction, vocabulary: usize) -> Selection {
        Selection::new(Rule::Nucleus, self.temperature, uniform)
            .top_k(self.top_k, vocabulary)
            .top_p(self.top_p)
            .min_p(self.min_p)
    }
}
