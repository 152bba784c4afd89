//! The pages of tokens that have been seen, as a tree for each key.
//!
//! ```text
//! key "a" ── [page 0: system prompt] ─┬─ [page 1: one question] ── [page 2: its answer]
//!                                     └─ [page 1: another question]
//! key "b" ── [page 0: system prompt]
//! ```

use std::collections::HashMap;
use std::sync::Arc;

use crate::kv_cache::SavedPage;

/// How many nodes the sweep checks for each node that is added. This keeps dead nodes from
/// outnumbering live ones.
const SWEEP_PER_NODE: usize = 4;

pub(super) type NodeId = usize;

/// What leads from a node's parent to the node.
#[derive(Clone, Copy)]
pub(super) enum Edge<'a> {
    /// The edge to a root, which has a key and no parent.
    Key(&'a [u8]),
    /// The parent, and the tokens of the page that follows it.
    Page(NodeId, &'a [u32]),
}

impl Edge<'_> {
    fn parent(self) -> Option<NodeId> {
        match self {
            Self::Key(_) => None,
            Self::Page(parent, _) => Some(parent),
        }
    }

    /// Writes the edge into `name` as `[ parent's ID | key or tokens ]`. Two such names are equal
    /// only if their edges are.
    fn spell(self, name: &mut Vec<u8>) -> &[u8] {
        name.clear();
        name.extend(self.parent().unwrap_or(NodeId::MAX).to_ne_bytes());
        name.extend_from_slice(match self {
            Self::Key(key) => key,
            Self::Page(_, tokens) => bytemuck::cast_slice(tokens),
        });
        name
    }
}

#[derive(Default)]
struct Node {
    /// The name of the edge that leads to this node, or `None` if the node is vacant.
    name: Option<Arc<[u8]>>,
    parent: Option<NodeId>,
    /// The number of the node's children and pins. The sweep keeps a node while it has any.
    users: usize,
    page: SavedPage,
}

#[derive(Default)]
pub(super) struct Tree {
    nodes: Vec<Node>,
    /// The IDs of removed nodes, which new nodes take first.
    vacant: Vec<NodeId>,
    /// Each node by the name of its edge. The map compares whole names, so a hash collision cannot
    /// match the wrong tokens.
    by_name: HashMap<Arc<[u8]>, NodeId>,
    /// A buffer for the name that is being looked up.
    name: Vec<u8>,
    /// The node that the sweep checked last.
    swept: NodeId,
    /// How many nodes the next sweep has to check.
    unswept: usize,
}

impl Tree {
    pub(super) fn len(&self) -> usize {
        self.by_name.len()
    }

    pub(super) fn find(&mut self, edge: Edge<'_>) -> Option<NodeId> {
        self.by_name.get(edge.spell(&mut self.name)).copied()
    }

    pub(super) fn find_or_add(&mut self, edge: Edge<'_>) -> NodeId {
        if let Some(found) = self.find(edge) {
            return found;
        }
        let id = self.vacant.pop().unwrap_or(self.nodes.len());
        self.nodes.resize_with(self.nodes.len().max(id + 1), Node::default);
        let name = Arc::<[u8]>::from(edge.spell(&mut self.name));
        self.by_name.insert(name.clone(), id);
        self.nodes[id] = Node { name: Some(name), parent: edge.parent(), ..Node::default() };
        edge.parent().inspect(|&parent| self.pin(parent));
        self.unswept += SWEEP_PER_NODE;
        id
    }

    pub(super) fn parent(&self, id: NodeId) -> Option<NodeId> {
        self.nodes[id].parent
    }

    pub(super) fn page(&self, id: NodeId) -> &SavedPage {
        &self.nodes[id].page
    }

    pub(super) fn page_mut(&mut self, id: NodeId) -> &mut SavedPage {
        &mut self.nodes[id].page
    }

    pub(super) fn pin(&mut self, id: NodeId) {
        self.nodes[id].users += 1;
    }

    pub(super) fn unpin(&mut self, id: NodeId) {
        self.nodes[id].users -= 1;
    }

    /// Checks the next `unswept` nodes, round robin. It removes the unpinned leaves whose pages the
    /// cache no longer holds, and then each ancestor that has become such a leaf.
    pub(super) fn sweep(&mut self, is_held: impl Fn(&SavedPage) -> bool) {
        for _ in 0..std::mem::take(&mut self.unswept) {
            self.swept = (self.swept + 1) % self.nodes.len();
            let mut candidate = Some(self.swept);
            while let Some(id) = candidate
                && self.nodes[id].users == 0
                && !is_held(&self.nodes[id].page)
                && let Node { name: Some(name), parent, .. } = std::mem::take(&mut self.nodes[id])
            {
                self.by_name.remove(&name);
                self.vacant.push(id);
                candidate = parent.inspect(|&parent| self.unpin(parent));
            }
        }
    }
}
