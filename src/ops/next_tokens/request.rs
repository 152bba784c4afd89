//! One request's part of a call, in the form that every back end computes with.

use super::report::REPORT_HEADER;
use super::{EditChange, Penalties, TokenEdit, Trial};
use crate::ops::random_sample::selection::Method;
use crate::ops::random_sample::{Fraction, Selection};

pub(crate) struct Request<'a> {
    /// From 1 to the width of the logits.
    pub(crate) vocabulary: usize,
    pub(crate) penalties: Penalties,
    /// In ascending order of their tokens. Those outside the vocabulary have no effect.
    pub(crate) edits: &'a [TokenEdit],
    /// What the drafts make of those edits, sorted by token and then by visit. At a node, a token's last change up
    /// to the node's visit replaces its edit.
    pub(crate) changes: Vec<EditChange>,
    /// How many alternatives to report, if log-probabilities are wanted.
    pub(crate) logprobs: Option<usize>,
    /// The root, then the drafts.
    pub(crate) nodes: Vec<Node<'a>>,
}

impl Request<'_> {
    /// Of each node's report.
    pub(super) fn report_words(&self) -> usize {
        self.logprobs.map_or(0, |alternatives| REPORT_HEADER + 2 * alternatives)
    }

    /// Whether any logit of `node` changes before the draw.
    pub(super) fn processes(&self, node: &Node<'_>) -> bool {
        !self.edits.is_empty() || node.visit > 0 || node.mask.is_some()
    }

    /// Sets `edits` to those that replace the request's own at `node`, in ascending order of their tokens.
    pub(super) fn changed_edits(&self, node: &Node<'_>, edits: &mut Vec<TokenEdit>) {
        edits.clear();
        let mut rest = &self.changes[..];
        while let Some(first) = rest.first() {
            let count = rest.partition_point(|change| change.edit.token == first.edit.token);
            let made = rest[..count].partition_point(|change| change.visit <= node.visit as u64);
            edits.extend(rest[..made].last().map(|change| change.edit));
            rest = &rest[count..];
        }
    }
}

pub(crate) struct Node<'a> {
    pub(crate) selection: Selection,
    /// Has a bit for every token of the vocabulary.
    pub(crate) mask: Option<&'a [u32]>,
    /// The node's number in the walk that the request's changes follow. It is 0 where none applies.
    pub(crate) visit: usize,
    /// The token and node of each draft that follows this node.
    pub(crate) children: Vec<(u32, usize)>,
    pub(crate) rejection: Option<Rejection>,
}

impl Node<'_> {
    /// A leaf whose logits nothing of its own changes.
    pub(crate) fn new(selection: Selection) -> Self {
        Self { selection, mask: None, visit: 0, children: Vec::new(), rejection: None }
    }

    /// The node of the first child that guessed `token`.
    pub(crate) fn child(&self, token: u32) -> Option<usize> {
        self.children.iter().find(|child| child.0 == token).map(|child| child.1)
    }

    /// What the engine is to draw. Rejection sampling needs the last token that top-k and top-p keep,
    /// and that is the one drawn by the highest random number.
    pub(super) fn engine_selection(&self) -> Selection {
        let mut selection = self.selection;
        if self.rejection.is_some() && matches!(selection.method(), Method::ByRank(_)) {
            selection.uniform = Fraction::ONE;
        }
        selection
    }
}

/// Rejection sampling at a node that is not greedy.
///
/// The *residual* starts as the odds of the tokens that the filters keep. Each trial scales its
/// draft's probabilities to the residual's mass, and is accepted with the chance `residual / scaled`
/// at its token. Otherwise the scaled probabilities are taken off the residual, down to 0. If all
/// fail, the token is drawn from what is left, in index order. Only rounding can leave nothing, and
/// the engine's token then stands.
///
/// Each token's arithmetic is IEEE f32 and masses are integers, so all back ends agree.
pub(crate) struct Rejection {
    /// At least one. Their tokens and rows lie inside the draft's probabilities, which are as wide as
    /// the logits.
    pub(crate) trials: Vec<Trial>,
    pub(crate) residual_uniform: Fraction,
}

impl TokenEdit {
    /// The processed logit. `kernels/processing.h` has the same operations in the same order.
    #[inline(always)]
    pub(super) fn apply(&self, logit: f32, penalties: &Penalties) -> f32 {
        let biased = logit + self.bias;
        let repetition = if self.count | self.in_prompt != 0 { penalties.repetition } else { 1.0 };
        // The sign is unpredictable, so both results are computed.
        let (divided, multiplied) = (biased / repetition, biased * repetition);
        let repeated = std::hint::select_unpredictable(biased > 0.0, divided, multiplied);
        let presence = std::hint::select_unpredictable(self.count != 0, penalties.presence, 0.0);
        let penalised = (-penalties.frequency).mul_add(self.count as f32, repeated) - presence;
        if self.bias == f32::NEG_INFINITY { f32::NEG_INFINITY } else { penalised }
    }
}
