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
//! and one at `+inf` wins. A row with a NaN, or with nothing above `-inf`, fails alone, and
//! [`RowFailure`] tells which. The logits are never modified.
//!
//! Probabilities are summed as integers, in steps of 2⁻⁴⁰ of the best token's. So the same logits,
//! settings and seed give the same token in any batch, with any number of threads and on any
//! instruction set or back end.
//!
//! [`SamplingParams`] lists a request's settings and their order. For speculative decoding,
//! [`Sampler::verify`] takes a [`Proposal`] and gives a [`Verdict`]. `docs/sampling.md` is the manual.

mod batch;
mod failure;
mod history;
mod params;
mod proposal;
mod request;
mod results;

use std::fmt;
use std::sync::Arc;

use candle_core::{Result, Tensor};

pub(crate) use self::batch::verify as verify_as;
pub use self::failure::RowFailure;
use self::history::History;
pub use self::params::SamplingParams;
pub use self::proposal::Proposal;
pub use self::results::{Sample, Verdict};
use crate::backend::Spare;
use crate::error::Check;
use crate::ops::next_tokens::distribution;
pub use crate::ops::random_sample::{Draw, NO_TOKEN, random_sample};
use crate::ops::random_sample::{MAX_VOCABULARY, check_logits};

/// One request's settings, history and random stream. A clone replays the stream from where it stands.
#[derive(Clone)]
pub struct Sampler {
    params: SamplingParams,
    seed: u64,
    history: History,
    /// The device memory of the last call on CUDA, kept for the next call. All samplers of that
    /// call share it.
    spare: Option<Arc<Spare>>,
}

/// Shows the request's state, and leaves out the device memory, which is no part of it.
impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { params, seed, history, spare: _ } = self;
        f.debug_struct("Sampler")
            .field("params", params)
            .field("seed", seed)
            .field("history", history)
            .finish()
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
        Ok(Self { history: History::new(&params), params, seed, spare: None })
    }

    /// Adds the request's prompt, which only the repetition penalty looks at. Tokens outside the
    /// vocabulary have no effect.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let params = SamplingParams::default().temperature(0.0).repetition_penalty(2.0);
    /// let mut sampler = Sampler::new(params, 0)?.with_prompt(&[1, 1]);
    /// assert_eq!(sampler.sample(&Tensor::new(&[2f32, 3.], &Device::Cpu)?)?, 0);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn with_prompt(mut self, prompt: &[u32]) -> Self {
        self.history.add_prompt(prompt);
        self
    }

    /// A request with the same settings, prompt and output so far, which goes on with the random
    /// numbers of another seed.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let logits = Tensor::new(&[0f32; 1000], &Device::Cpu)?;
    /// let mut first = Sampler::new(SamplingParams::default(), 1)?;
    /// first.sample(&logits)?;
    /// let mut second = first.fork(2);
    /// assert_eq!(first.output(), second.output());
    /// assert_ne!(first.sample(&logits)?, second.sample(&logits)?);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn fork(&self, seed: u64) -> Self {
        Self { seed, ..self.clone() }
    }

    /// The tokens drawn so far.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let mut sampler = Sampler::new(SamplingParams::default(), 0)?;
    /// let token = sampler.sample(&Tensor::new(&[2f32, 3.], &Device::Cpu)?)?;
    /// assert_eq!(sampler.output(), [token]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn output(&self) -> &[u32] {
        self.history.output()
    }

    /// Appends tokens to the output as if the request had drawn them: the penalties count them, and the random
    /// stream moves past their positions. This is how a draft model's sampler follows the target's.
    ///
    /// # Errors
    /// If a token is outside the [vocabulary](SamplingParams::vocabulary). Nothing changes then.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let logits = Tensor::new(&[0f32; 1000], &Device::Cpu)?;
    /// let mut first = Sampler::new(SamplingParams::default().presence_penalty(2.0), 0)?;
    /// let mut second = first.clone();
    /// second.push(&[first.sample(&logits)?])?;
    /// assert_eq!(first.sample(&logits)?, second.sample(&logits)?);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn push(&mut self, tokens: &[u32]) -> Result<()> {
        const CHECK: Check = Check("Sampler::push");
        let vocabulary = self.params.vocabulary_within(CHECK, MAX_VOCABULARY)?;
        CHECK.tokens("tokens", tokens, vocabulary)?;
        tokens.iter().for_each(|&token| self.history.push(token));
        Ok(())
    }

    /// Takes back the last `tokens` tokens of the output: the penalties' counts and the random
    /// stream return to what they were before those tokens.
    ///
    /// # Errors
    /// If the output is shorter. Nothing changes then.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let logits = Tensor::new(&[0f32; 1000], &Device::Cpu)?;
    /// let mut sampler = Sampler::new(SamplingParams::default().presence_penalty(2.0), 0)?;
    /// let token = sampler.sample(&logits)?;
    /// sampler.rewind(1)?;
    /// assert_eq!(sampler.sample(&logits)?, token);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn rewind(&mut self, tokens: usize) -> Result<()> {
        let drawn = self.output().len();
        let expected = format_args!("at most the {drawn} of the output");
        Check("Sampler::rewind").value(tokens <= drawn, "tokens", tokens, expected)?;
        (0..tokens).for_each(|_| self.history.pop());
        Ok(())
    }

    /// Draws the request's next token from `[V]` or `[1, V]` logits in F32, F16 or BF16.
    ///
    /// # Errors
    /// If the shape or dtype does not fit, a setting names a token that the logits lack, or they hold
    /// a NaN or nothing that may be drawn. The request does not change then.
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
        let mut rows = batch::sample(Check("Sampler::sample"), [(self, None)], logits)?;
        rows.swap_remove(0).map(|sample| sample.token())
    }

    /// The distribution that [`Sampler::sample`] would draw from now, after every setting, as F32 in the shape of
    /// `logits` and on their device. The request does not change.
    ///
    /// This is what a draft model hands to [`Proposal::probabilities`]. A greedy request gives 1 for its token,
    /// and padding gets 0. Every back end gives the same bits.
    ///
    /// # Errors
    /// As [`Sampler::sample`].
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let sampler = Sampler::new(SamplingParams::default().top_k(2), 0)?;
    /// let probabilities = sampler.probabilities(&Tensor::new(&[3f32, 1., 3.], &Device::Cpu)?)?;
    /// assert_eq!(probabilities.to_vec1::<f32>()?, [0.5, 0., 0.5]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn probabilities(&self, logits: &Tensor) -> Result<Tensor> {
        const CHECK: Check = Check("Sampler::probabilities");
        let width = check_logits(CHECK, logits, 1, "sampler")?;
        let vocabulary = self.params.vocabulary_within(CHECK, width)?;
        let request = request::last_kept(self, vocabulary);
        // SAFETY: `check_logits` has shown that the logits are one row of floats, and
        // `vocabulary_within` that the row holds the request's vocabulary. `last_kept` makes one
        // node with a random number of 1, and asks for no log-probabilities.
        let (probabilities, token) = unsafe { distribution(&request, logits) }?;
        match RowFailure::of_token(token) {
            Some(failure) => Err(failure.refusal(CHECK, 0)),
            None => Ok(probabilities),
        }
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
        let requests = samplers.into_iter().map(|sampler| (sampler, None));
        batch::sample(Check("Sampler::sample_batch"), requests, logits)
    }

    /// [`Sampler::sample_batch`], with a mask of the allowed tokens for any of the requests.
    ///
    /// Token `t` is allowed if bit `t % 32` of `mask[t / 32]` is set, as in llguidance and
    /// XGrammar. Bits past the vocabulary are ignored. A request fails alone if its mask is shorter
    /// than its vocabulary, or allows nothing.
    ///
    /// # Errors
    /// The whole call fails, and no stream advances, if the shape or dtype does not fit.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// let mut sampler = Sampler::new(SamplingParams::default().temperature(0.0), 0)?;
    /// let logits = Tensor::new(&[[1f32, 9., 2.]], &Device::Cpu)?;
    /// let mask: &[u32] = &[0b101];
    /// let mut samples = Sampler::sample_batch_masked([(&mut sampler, Some(mask))], &logits)?;
    /// assert_eq!(samples.remove(0)?.token(), 2);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn sample_batch_masked<'a>(
        requests: impl IntoIterator<Item = (&'a mut Sampler, Option<&'a [u32]>)>,
        logits: &Tensor,
    ) -> Result<Vec<Result<Sample>>> {
        batch::sample(Check("Sampler::sample_batch_masked"), requests, logits)
    }

    /// Verifies a draft, and advances the request by the accepted tokens and one more.
    ///
    /// `logits` is `[1 + drafts, V]`: the root's row, then the row after each draft. The tokens follow
    /// the distribution of plain decoding, with every setting applied at each position. Without the
    /// draft's [probabilities](Proposal::probabilities), or for a greedy request, they are the very
    /// tokens that [`Sampler::sample`] would draw from those rows.
    ///
    /// A draft after which nothing can be drawn is not accepted, but becomes the next token, so that a
    /// request fails no earlier than in plain decoding.
    ///
    /// # Errors
    /// As [`Sampler::sample`] for the root's row, or if the proposal does not fit its tree and the
    /// logits. The request does not change then.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// use candle_decode::{DraftTree, sampler::Proposal};
    ///
    /// let mut sampler = Sampler::new(SamplingParams::default().temperature(0.0), 0)?;
    /// let logits = Tensor::new(&[[0f32, 9., 0.], [9., 0., 0.], [0., 0., 9.]], &Device::Cpu)?;
    /// let verdict = sampler.verify(Proposal::new(&DraftTree::chain(2), &[1, 2]), &logits)?;
    /// assert_eq!(verdict.accepted(), [0]);
    /// assert_eq!(sampler.output(), [1, 0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn verify(&mut self, proposal: Proposal<'_>, logits: &Tensor) -> Result<Verdict> {
        batch::verify(Check("Sampler::verify"), vec![(self, proposal)], logits)?.swap_remove(0)
    }

    /// Verifies each request's draft, in one call. Each gets what [`Sampler::verify`] would give it
    /// alone, verdict or error.
    ///
    /// `logits` holds the `1 + drafts` rows of each request, end to end and without padding. A
    /// request with an empty tree is simply sampled.
    ///
    /// # Errors
    /// The whole call fails, and no request changes, if the shape or dtype of `logits` does not fit.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// use candle_decode::{DraftTree, sampler::Proposal};
    ///
    /// let mut requests = vec![Sampler::new(SamplingParams::default().temperature(0.0), 0)?; 2];
    /// let (one, none) = (DraftTree::chain(1), DraftTree::default());
    /// let proposals = [Proposal::new(&one, &[1]), Proposal::new(&none, &[])];
    /// let logits = Tensor::new(&[[0f32, 9.], [9., 0.], [0., 9.]], &Device::Cpu)?;
    /// let mut verdicts = Sampler::verify_batch(requests.iter_mut().zip(proposals), &logits)?;
    /// assert_eq!(verdicts.remove(0)?.accepted(), [0]);
    /// assert_eq!([requests[0].output(), requests[1].output()], [&[1, 0][..], &[1]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn verify_batch<'a>(
        requests: impl IntoIterator<Item = (&'a mut Sampler, Proposal<'a>)>,
        logits: &Tensor,
    ) -> Result<Vec<Result<Verdict>>> {
        batch::verify(Check("Sampler::verify_batch"), requests.into_iter().collect(), logits)
    }
}
