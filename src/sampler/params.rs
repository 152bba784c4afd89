//! A request's sampling settings, the checks of their ranges, and their conversion to the form that
//! the operators take.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::Result;

use crate::error::Check;
use crate::ops::next_tokens::Penalties;
use crate::ops::random_sample::{Fraction, MAX_VOCABULARY, Method, Rule, Selection};

/// The limit on a request's alternatives. There is one because a GPU finds them one after another.
const MAX_ALTERNATIVES: usize = 256;

/// How a request's tokens are drawn. The default samples from the model's own distribution.
///
/// The settings apply in this order, and [`Sampler::new`](super::Sampler::new) checks their ranges:
///
/// 1. the vocabulary, after which log-probabilities are taken;
/// 2. the call's mask, and banned tokens;
/// 3. logit bias;
/// 4. the repetition, frequency and presence penalties;
/// 5. temperature, top-k, top-p over what top-k kept, then min-p.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    pub(super) penalty_window: Option<usize>,
    pub(super) logit_bias: BTreeMap<u32, f32>,
    pub(super) banned_tokens: BTreeSet<u32>,
    pub(super) logprobs: Option<usize>,
    vocabulary: Option<usize>,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            penalty_window: None,
            logit_bias: BTreeMap::new(),
            banned_tokens: BTreeSet::new(),
            logprobs: None,
            vocabulary: None,
        }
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

    /// Keeps the fewest best tokens that hold this much probability, and at least one. The value
    /// lies from 0 to 1, and the default, 1, keeps all.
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

    /// Keeps the tokens that are at least this likely, relative to the best. The value lies
    /// from 0 to 1, and the default, 0, keeps all.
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

    /// Divides the positive logits of the tokens in the [prompt](super::Sampler::with_prompt) or the
    /// output by this, and multiplies the negative ones. The value is finite and above 0, and the
    /// default, 1, is off.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let greedy = SamplingParams::default().temperature(0.0);
    /// let mut sampler = Sampler::new(greedy.repetition_penalty(2.0), 0)?.with_prompt(&[1]);
    /// assert_eq!(sampler.sample(&Tensor::new(&[2f32, 3.], &Device::Cpu)?)?, 0);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn repetition_penalty(mut self, penalty: f32) -> Self {
        self.repetition_penalty = penalty;
        self
    }

    /// Subtracts this from a token's logit for each time that the token is in the output. The value
    /// lies from -2 to 2, and the default is 0.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let greedy = SamplingParams::default().temperature(0.0);
    /// let mut sampler = Sampler::new(greedy.frequency_penalty(0.6), 0)?;
    /// let logits = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
    /// for token in [1, 1, 0] {
    ///     assert_eq!(sampler.sample(&logits)?, token);
    /// }
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.frequency_penalty = penalty;
        self
    }

    /// Subtracts this once from the logit of each token in the output. The value lies from -2 to 2,
    /// and the default is 0.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let greedy = SamplingParams::default().temperature(0.0);
    /// let mut sampler = Sampler::new(greedy.presence_penalty(1.5), 0)?;
    /// let logits = Tensor::new(&[2f32, 3.], &Device::Cpu)?;
    /// for token in [1, 0, 1] {
    ///     assert_eq!(sampler.sample(&logits)?, token);
    /// }
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.presence_penalty = penalty;
        self
    }

    /// Lets the three penalties see only the last `tokens` tokens of the prompt and the output together, as
    /// `repeat_last_n` does in candle's examples. With 0 they see none, and by default all.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let params = SamplingParams::default().temperature(0.0).repetition_penalty(2.0);
    /// let mut sampler = Sampler::new(params.penalty_window(1), 0)?.with_prompt(&[1, 0]);
    /// assert_eq!(sampler.sample(&Tensor::new(&[2f32, 3., 2.5], &Device::Cpu)?)?, 1);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn penalty_window(mut self, tokens: usize) -> Self {
        self.penalty_window = Some(tokens);
        self
    }

    /// Adds a value from -100 to 100 to each of these tokens' logits. If a token is listed twice,
    /// the later value counts. The call replaces any earlier list.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let greedy = SamplingParams::default().temperature(0.0);
    /// let mut sampler = Sampler::new(greedy.logit_bias([(0, 5.0)]), 0)?;
    /// assert_eq!(sampler.sample(&Tensor::new(&[2f32, 3.], &Device::Cpu)?)?, 0);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn logit_bias(mut self, biases: impl IntoIterator<Item = (u32, f32)>) -> Self {
        self.logit_bias = biases.into_iter().collect();
        self
    }

    /// These tokens are never drawn, whatever their bias. The call replaces any earlier list.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let greedy = SamplingParams::default().temperature(0.0);
    /// let mut sampler = Sampler::new(greedy.banned_tokens([1]), 0)?;
    /// assert_eq!(sampler.sample(&Tensor::new(&[2f32, 3.], &Device::Cpu)?)?, 0);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn banned_tokens(mut self, tokens: impl IntoIterator<Item = u32>) -> Self {
        self.banned_tokens = tokens.into_iter().collect();
        self
    }

    /// Gives each [`Sample`](super::Sample) its log-probability, and this many of the likeliest tokens
    /// with theirs, from 0 to 256. They are the model's own: of the settings, only the
    /// [vocabulary](Self::vocabulary) changes them.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let mut sampler = Sampler::new(SamplingParams::default().logprobs(2), 0)?;
    /// let logits = Tensor::new(&[[0f32, 2., 1.]], &Device::Cpu)?;
    /// let sample = Sampler::sample_batch([&mut sampler], &logits)?.remove(0)?;
    /// assert_eq!(sample.top_logprobs().len(), 2);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn logprobs(mut self, alternatives: usize) -> Self {
        self.logprobs = Some(alternatives);
        self
    }

    /// The number of real tokens. Logits from there on are padding, which is never drawn or read.
    /// By default there is no padding.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let greedy = SamplingParams::default().temperature(0.0);
    /// let mut sampler = Sampler::new(greedy.vocabulary(2), 0)?;
    /// assert_eq!(sampler.sample(&Tensor::new(&[2f32, 3., 9.], &Device::Cpu)?)?, 1);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn vocabulary(mut self, tokens: usize) -> Self {
        self.vocabulary = Some(tokens);
        self
    }

    pub(crate) fn check(&self, check: Check) -> Result<()> {
        check.non_negative("temperature", self.temperature)?;
        check.fraction("top_p", self.top_p)?;
        check.fraction("min_p", self.min_p)?;
        let repetition = self.repetition_penalty;
        let positive = repetition > 0.0 && repetition.is_finite();
        check.value(positive, "repetition_penalty", repetition, "a finite value above 0")?;
        for (name, penalty) in [
            ("frequency_penalty", self.frequency_penalty),
            ("presence_penalty", self.presence_penalty),
        ] {
            check.value(penalty.abs() <= 2.0, name, penalty, "a value from -2 to 2")?;
        }
        for (token, bias) in &self.logit_bias {
            let name = format_args!("logit_bias[{token}]");
            check.value(bias.abs() <= 100.0, name, bias, "a value from -100 to 100")?;
        }
        let alternatives = self.logprobs.unwrap_or(0);
        let expected = format_args!("at most {MAX_ALTERNATIVES} alternatives");
        check.value(alternatives <= MAX_ALTERNATIVES, "logprobs", alternatives, expected)?;
        self.vocabulary_within(check, MAX_VOCABULARY).map(drop)
    }

    /// Returns the number of real tokens in a row of `width` logits. It is an error if the
    /// vocabulary does not fit the row, or if a bias or a ban names a token outside the vocabulary.
    pub(crate) fn vocabulary_within(&self, check: Check, width: usize) -> Result<usize> {
        let vocabulary = self.vocabulary.unwrap_or(width);
        let expected = format_args!("1 to {width} tokens");
        check.value((1..=width).contains(&vocabulary), "vocabulary", vocabulary, expected)?;
        let highest = [
            ("logit_bias", self.logit_bias.keys().next_back()),
            ("banned_tokens", self.banned_tokens.last()),
        ];
        for (name, token) in highest {
            if let Some(token) = token.filter(|&&token| token as usize >= vocabulary) {
                let found = format_args!("holds the token {token}");
                return Err(check.refusal(name, found, format_args!("tokens below {vocabulary}")));
            }
        }
        Ok(vocabulary)
    }

    pub(super) fn is_greedy(&self) -> bool {
        self.selection(Fraction::ONE, MAX_VOCABULARY).method() == Method::Greedy
    }

    pub(super) fn penalties(&self) -> Penalties {
        Penalties {
            repetition: self.repetition_penalty,
            frequency: self.frequency_penalty,
            presence: self.presence_penalty,
        }
    }

    pub(super) fn selection(&self, uniform: Fraction, vocabulary: usize) -> Selection {
        Selection::new(Rule::Nucleus, self.temperature, uniform)
            .top_k(self.top_k, vocabulary)
            .top_p(self.top_p)
            .min_p(self.min_p)
    }
}
