//! A committed draft tree whose branches a sequence still holds.
//!
//! Such a sequence is not one line of text, so it cannot take another step. The tree is remembered
//! until a compaction or a truncation leaves a single path.

use candle_core::Result;

use crate::DraftTree;
use crate::error::Check;
use crate::ops::keep_accepted::Draft;

/// A token of the tree. It and its parent are identified by the slots at which they were committed,
/// even if a compaction has moved them since.
#[derive(Clone, Copy, Debug)]
struct Node {
    slot: usize,
    parent: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Branches {
    /// The slot of the tree's first draft.
    start: usize,
    /// The first slot whose token is not the child of the token in the slot before it. This slot
    /// always lies within the sequence.
    branch: usize,
    /// The token that each slot from `start` on holds now.
    nodes: Vec<Node>,
}

impl Branches {
    /// The branches of a tree whose drafts stand from slot `start` on, or `None` for a chain.
    pub(super) fn new(tree: &DraftTree, start: usize) -> Option<Self> {
        let branch = start + tree.first_branch()?;
        let nodes = tree.parents().iter().zip(start..).map(|(parent, slot)| Node {
            slot,
            parent: parent.map(|draft| start + draft).or(start.checked_sub(1)),
        });
        Some(Self { start, branch, nodes: nodes.collect() })
    }

    pub(super) fn start(&self) -> usize {
        self.start
    }

    #[cfg(test)]
    pub(super) fn branch(&self) -> usize {
        self.branch
    }

    #[cfg(test)]
    pub(super) fn end(&self) -> usize {
        self.start + self.nodes.len()
    }

    /// The branches that are left in the first `length` slots, or `None` if those hold one path.
    pub(super) fn truncated(mut self, length: usize) -> Option<Self> {
        self.nodes.truncate(length.saturating_sub(self.start));
        (self.branch < length).then_some(self)
    }

    /// The token that `slot` holds now. Before the tree, each token is the child of the previous
    /// one.
    fn node(&self, slot: usize) -> Node {
        match slot.checked_sub(self.start) {
            Some(draft) => self.nodes[draft],
            None => Node { slot, parent: slot.checked_sub(1) },
        }
    }

    /// The branches that are left after a compaction by `draft`, whose indices must be in range.
    /// `index` is the draft's place in the call's list, for the error message.
    ///
    /// If the compaction covers the first branch, it settles the sequence and the result is `None`.
    /// The kept drafts then have to be one path of the tree.
    pub(super) fn after(
        &self,
        check: Check,
        index: usize,
        draft: &Draft<'_>,
    ) -> Result<Option<Self>> {
        let base = draft.length - draft.drafted;
        let kept = draft.accepted.iter().map(|&accepted| self.node(base + accepted));
        if self.branch < base {
            let nodes = self.nodes[..base - self.start].iter().copied().chain(kept).collect();
            return Ok(Some(Self { nodes, ..*self }));
        }
        let mut previous = base.checked_sub(1);
        for (node, accepted) in kept.zip(draft.accepted) {
            let touches_tree = node.slot >= self.start || previous >= Some(self.start);
            if touches_tree && node.parent != previous {
                return Err(check.refusal(
                    format_args!("drafts[{index}].accepted"),
                    format_args!("keeps draft {accepted} after a token that is not its parent"),
                    "one path of the draft tree",
                ));
            }
            previous = Some(node.slot);
        }
        Ok(None)
    }
}
