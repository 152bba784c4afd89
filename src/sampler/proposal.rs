//! A request's drafted tokens, with their probabilities and masks, and the checks that they fit
//! their tree and the logits.

use candle_core::{Result, Tensor};

use crate::DraftTree;
use crate::error::Check;

const MASK_BITS: usize = u32::BITS as usize;

/// Drafted tokens for [`Sampler::verify`](super::Sampler::verify), which checks them.
#[derive(Clone, Copy, Debug)]
pub struct Proposal<'a> {
    /// The parent of each draft, or `None` for a draft that follows the root.
    parents: &'a [Option<usize>],
    /// How many of the first drafts are fed to the model, and so have rows of logits. Only a
    /// scheduler feeds fewer than all.
    fed: usize,
    pub(crate) tokens: &'a [u32],
    pub(super) probabilities: Option<&'a Tensor>,
    /// The row of `probabilities` for each draft. Without this list, draft `i` has row `i`.
    probability_rows: Option<&'a [usize]>,
    /// The masks of the root and of every draft, fed or not, end to end.
    masks: Option<&'a [u32]>,
}

impl<'a> Proposal<'a> {
    /// Proposes one token for each draft of `tree`. The tokens may have been chosen in any way.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// # use candle_decode::{DraftTree, sampler::Proposal};
    /// let mut sampler = Sampler::new(SamplingParams::default(), 0)?;
    /// let logits = Tensor::new(&[[0f32, 99.], [99., 0.]], &Device::Cpu)?;
    /// let verdict = sampler.verify(Proposal::new(&DraftTree::chain(1), &[1]), &logits)?;
    /// assert_eq!(verdict.accepted(), [0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn new(tree: &'a DraftTree, tokens: &'a [u32]) -> Self {
        Self { parents: tree.parents(), fed: tree.len(), tokens, ..Self::undrafted(None) }
    }

    /// The distributions that the drafts were drawn from, which let more of them be accepted.
    ///
    /// `probabilities` is any view of `[drafts, V]` in F32, F16 or BF16, as wide as the logits and on
    /// their device. Values lie from 0 to 1, and a row is divided by its sum. Each draft must be a
    /// random draw from its row, with a seed other than the request's: siblings are independent, or a
    /// later one's row leaves the earlier ones out. For drafts that are picked, such as the top k of a
    /// draft model, give no probabilities.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// # use candle_decode::{DraftTree, sampler::Proposal};
    /// let mut sampler = Sampler::new(SamplingParams::default(), 0)?;
    /// let logits = Tensor::new(&[[0f32, 0.], [0., 0.]], &Device::Cpu)?;
    /// let (tree, draft) = (DraftTree::chain(1), Tensor::new(&[[0.5f32, 0.5]], &Device::Cpu)?);
    /// // A draft model that agrees with the target is always right.
    /// let verdict = sampler.verify(Proposal::new(&tree, &[1]).probabilities(&draft), &logits)?;
    /// assert_eq!(verdict.accepted(), [0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn probabilities(mut self, probabilities: &'a Tensor) -> Self {
        self.probabilities = Some(probabilities);
        self.probability_rows = None;
        self
    }

    /// [`Proposal::probabilities`] from a tensor of any number of rows: draft `i` was drawn from row
    /// `rows[i]`.
    ///
    /// Siblings can share a row, and the requests of a batch can share one tensor. That is the fast
    /// way, since different tensors in one call are first copied into one.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// # use candle_decode::{DraftTree, sampler::Proposal};
    /// let mut sampler = Sampler::new(SamplingParams::default(), 0)?;
    /// let logits = Tensor::new(&[[0f32, 0.]; 3], &Device::Cpu)?;
    /// let (tree, draft) = (DraftTree::new([None, None])?, Tensor::new(&[[0.5f32, 0.5]], &Device::Cpu)?);
    /// let proposal = Proposal::new(&tree, &[1, 0]).probabilities_in(&draft, &[0, 0]);
    /// assert_eq!(sampler.verify(proposal, &logits)?.accepted(), [0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn probabilities_in(mut self, probabilities: &'a Tensor, rows: &'a [usize]) -> Self {
        self.probabilities = Some(probabilities);
        self.probability_rows = Some(rows);
        self
    }

    /// The allowed tokens for each row of the logits: `1 + drafts` masks of one length, end to end, each
    /// as for [`Sampler::sample_batch_masked`](super::Sampler::sample_batch_masked).
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_decode::sampler::{Sampler, SamplingParams};
    /// # use candle_decode::{DraftTree, sampler::Proposal};
    /// let mut sampler = Sampler::new(SamplingParams::default(), 0)?;
    /// let (tree, logits) = (DraftTree::chain(1), Tensor::new(&[[0f32, 0.]; 2], &Device::Cpu)?);
    /// sampler.verify(Proposal::new(&tree, &[1]).masks(&[0b10, 0b01]), &logits)?;
    /// assert_eq!(sampler.output(), [1, 0]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn masks(mut self, masks: &'a [u32]) -> Self {
        self.masks = Some(masks);
        self
    }

    /// Makes a proposal without drafts, whose verification is plain sampling.
    pub(crate) fn undrafted(mask: Option<&'a [u32]>) -> Self {
        Self {
            parents: &[],
            fed: 0,
            tokens: &[],
            probabilities: None,
            probability_rows: None,
            masks: mask,
        }
    }

    /// Limits the fed drafts to the first `drafts`. The masks and probabilities still cover all
    /// drafts.
    pub(crate) fn feed_at_most(&mut self, drafts: usize) {
        self.fed = self.fed.min(drafts);
    }

    /// The parent of each draft that is fed.
    pub(crate) fn fed_parents(&self) -> &'a [Option<usize>] {
        &self.parents[..self.fed]
    }

    /// Counts the root and the drafts that are fed, each of which has a row of logits.
    pub(crate) fn nodes(&self) -> usize {
        1 + self.fed
    }

    /// Returns the part of a node's mask that covers the vocabulary, if the proposal has masks.
    pub(super) fn mask(&self, node: usize, vocabulary: usize) -> Option<&'a [u32]> {
        self.masks.map(|masks| {
            let mask_len = masks.len() / (1 + self.parents.len());
            &masks[mask_len * node..][..vocabulary.div_ceil(MASK_BITS)]
        })
    }

    pub(super) fn probability_row(&self, draft: usize) -> usize {
        self.probability_rows.map_or(draft, |rows| rows[draft])
    }

    /// Checks that the tokens, masks and probabilities fit the tree and the logits. A row of
    /// `logits` has `width` elements, of which the request uses the first `vocabulary`.
    pub(super) fn check(
        &self,
        check: Check,
        logits: &Tensor,
        width: usize,
        vocabulary: usize,
    ) -> Result<()> {
        self.check_tokens(check, width)?;
        let nodes = 1 + self.parents.len();
        let min_len = vocabulary.div_ceil(MASK_BITS);
        if let Some(len) = self.masks.map(<[u32]>::len)
            && (len / nodes < min_len || len % nodes != 0)
        {
            let name = if nodes == 1 { "mask" } else { "masks" };
            let found = format_args!("has {len} words");
            let expected = format_args!(
                "{nodes} × at least {min_len}: a bit for each of {vocabulary} tokens in each row"
            );
            return Err(check.refusal(name, found, expected));
        }
        let Some(probabilities) = self.probabilities else { return Ok(()) };
        check.float("probabilities", probabilities.dtype())?;
        check.same_device("probabilities", probabilities, logits)?;
        check.element_count("probabilities", probabilities)?;
        match (self.probability_rows, probabilities.dims()) {
            (None, _) => check.shape("probabilities", probabilities, &[self.parents.len(), width]),
            (Some(rows), &[count, found]) if found == width => {
                self.check_per_draft(check, "rows", rows.iter().copied(), count)
            }
            _ => Err(check.wrong_shape(
                "probabilities",
                probabilities,
                format_args!("[rows, {width}]"),
            )),
        }
    }

    /// Checks that there is a token for each draft, and that each is below `end`.
    pub(crate) fn check_tokens(&self, check: Check, end: usize) -> Result<()> {
        self.check_per_draft(check, "tokens", self.tokens.iter().map(|&token| token as usize), end)
    }

    /// Checks that the argument `name` has one index for each draft, and that each is below `end`.
    fn check_per_draft(
        &self,
        check: Check,
        name: &str,
        indices: impl ExactSizeIterator<Item = usize>,
        end: usize,
    ) -> Result<()> {
        let found = indices.len();
        let drafts = self.parents.len();
        if found != drafts {
            return Err(check.refusal(
                name,
                format_args!("has length {found}"),
                format_args!("{drafts}: one per draft"),
            ));
        }
        indices.enumerate().try_for_each(|(draft, index)| {
            check.value(
                index < end,
                format_args!("{name}[{draft}]"),
                index,
                format_args!("less than {end}"),
            )
        })
    }
}
