//! One request's part of a call, in the form that every back end computes with.

use super::report::REPORT_HEADER;
use super::{EditChange, Penalties, TokenEdit, Trial};
use crate::ops::random_sample::selection::Method;
use crate::ops::random_sample::{Fraction, Selection};

/// A tree of nodes with the settings that they have in common. Plain sampling is a tree of one
/// node.
pub(crate) struct Request<'a> {
    /// The number of real tokens, from 1 to the width of the logits.
    pub(crate) vocabulary: usize,
    pub(crate) penalties: Penalties,
    /// The edits at the root, in ascending order of their tokens. Those outside the vocabulary have
    /// no effect.
    pub(crate) edits: &'a [TokenEdit],
    /// How the drafts change those edits, sorted by token and then by visit. At a node, a token's
    /// edit is replaced by its last change whose visit is not after the node's.
    pub(crate) changes: Vec<EditChange>,
    /// How many alternatives to report, if log-probabilities are wanted.
    pub(crate) logprobs: Option<usize>,
    /// The root, then the drafts.
    pub(crate) nodes: Vec<Node<'a>>,
}

impl Request<'_> {
    /// Returns the number of `u32`s in each node's report, or 0 if the request wants none.
    pub(super) fn report_len(&self) -> usize {
        self.logprobs.map_or(0, |alternatives| REPORT_HEADER + 2 * alternatives)
    }

    /// Returns whether an edit or a mask can change a logit of `node` before the draw.
    pub(super) fn processes(&self, node: &Node<'_>) -> bool {
        !self.edits.is_empty() || node.visit > 0 || node.mask.is_some()
    }

    /// Sets `edits` to those that replace the request's own at `node`, in ascending order of their
    /// tokens.
    pub(super) fn changed_edits(&self, node: &Node<'_>, edits: &mut Vec<TokenEdit>) {
        edits.clear();
        let mut rest = &self.changes[..];
        while let Some(first) = rest.first() {
            // The first `count` changes belong to one token. By this node, the walk has made
            // `applied` of them.
            let count = rest.partition_point(|change| change.edit.token == first.edit.token);
            let applied = rest[..count].partition_point(|change| change.visit <= node.visit as u64);
            edits.extend(rest[..applied].last().map(|change| change.edit));
            rest = &rest[count..];
        }
    }
}

/// The root or a draft, with the settings for its row of logits.
pub(crate) struct Node<'a> {
    pub(crate) selection: Selection,
    /// The allowed tokens, if not all are. The mask has a bit for every token of the vocabulary.
    pub(crate) mask: Option<&'a [u32]>,
    /// The node's number in the depth-first walk that the request's changes follow. It is 0 if no
    /// change applies to the node.
    pub(crate) visit: usize,
    /// The token and node of each draft that follows this node.
    pub(crate) children: Vec<(u32, usize)>,
    pub(crate) rejection: Option<Rejection>,
}

impl Node<'_> {
    /// Makes a node without children, mask, changed edits or rejection sampling.
    pub(crate) fn new(selection: Selection) -> Self {
        Self { selection, mask: None, visit: 0, children: Vec::new(), rejection: None }
    }

    /// Returns the node of the first child that guessed `token`.
    pub(crate) fn child(&self, token: u32) -> Option<usize> {
        self.children.iter().find(|child| child.0 == token).map(|child| child.1)
    }

    /// Returns the selection that `random_sample`'s kernels draw with. Rejection sampling needs to
    /// know the last token that top-k and top-p keep, and a random number of 1 draws exactly that.
    pub(super) fn draw_selection(&self) -> Selection {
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
/// draft's probabilities to the residual's mass, and is accepted with the chance
/// `residual / scaled` at its token. Otherwise the scaled probabilities are subtracted from the
/// residual, down to 0. If all trials fail, the token is drawn from what is left, in index order.
/// Only rounding can leave nothing, and the token that `random_sample`'s kernels drew then stands.
///
/// Each token's arithmetic is IEEE f32 and masses are integers, so all back ends agree.
pub(crate) struct Rejection {
    /// The drafts to try, in order. There is at least one. Their tokens and rows lie inside the
    /// drafts' probabilities, which are as wide as the logits.
    pub(crate) trials: Vec<Trial>,
    /// The random number for the draw from the residual, if all trials fail.
    pub(crate) residual_uniform: Fraction,
}

impl TokenEdit {
    /// Returns `logit` after the bias and the penalties. `kernels/processing.h` has the same
    /// operations in the same order, so that a GPU gets the same bits.
    #[inline(always)]
    pub(super) fn apply(&self, logit: f32, penalties: &Penalties) -> f32 {
        let biased = logit + self.bias;
        let has_occurred = self.count | self.prompt_count != 0;
        let repetition = if has_occurred { penalties.repetition } else { 1.0 };
        // The sign is unpredictable, so both results are computed.
        let (divided, multiplied) = (biased / repetition, biased * repetition);
        let repeated = std::hint::select_unpredictable(biased > 0.0, divided, multiplied);
        let presence = std::hint::select_unpredictable(self.count != 0, penalties.presence, 0.0);
        let penalised = (-penalties.frequency).mul_add(self.count as f32, repeated) - presence;
        if self.bias == f32::NEG_INFINITY { f32::NEG_INFINITY } else { penalised }
    }
}
