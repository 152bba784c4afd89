//! A committed draft tree whose branches a sequence still holds.

use candle_core::Result;

use super::Draft;
use crate::DraftTree;
use crate::error::Check;

/// A token, by the slots at which it and its parent were committed.
#[derive(Clone, Copy, Debug)]
struct Node {
    slot: usize,
    parent: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Branches {
    /// The slot of the tree's first draft.
    start: usize,
    /// The first slot that does not follow the slot before it. The sequence is longer than that.
    branch: usize,
    /// What each slot from `start` on holds now.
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

    /// What is left in the first `length` slots.
    pub(super) fn truncated(mut self, length: usize) -> Option<Self> {
        self.nodes.truncate(length.saturating_sub(self.start));
        (self.branch < length).then_some(self)
    }

    fn node(&self, slot: usize) -> Node {
        match slot.checked_sub(self.start) {
            Some(draft) => self.nodes[draft],
            None => Node { slot, parent: slot.checked_sub(1) },
        }
    }

    /// What is left after `drafts[index]`, whose indices are in range. If that is nothing, the sequence is
    /// settled, so the kept drafts have to be one path.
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
