//! A request's output, and the few tokens whose logits its settings change.
//!
//! Each such token has a `TokenEdit` with its bias and the counts that the penalties need. The
//! counts are updated as tokens enter and leave the penalty window, so a step never rereads the
//! text.

use std::collections::HashMap;

use super::SamplingParams;
use crate::ops::next_tokens::{EditChange, Node, TokenEdit};

#[derive(Clone, Debug)]
pub(super) struct History {
    output: Vec<u32>,
    /// One edit for each token that is biased, banned or penalised, in ascending order of tokens.
    /// Kernels read this list as it is, so a step's cost grows only with the distinct tokens.
    edits: Vec<TokenEdit>,
    /// Whether the prompt's tokens are counted. Only the repetition penalty looks at them.
    counts_prompt: bool,
    /// Whether the output's tokens are counted, as each of the three penalties needs.
    counts_output: bool,
    /// How many of the latest tokens the penalties see, if not all.
    window: Option<usize>,
    /// The end of the prompt, as far as a window can ever see it. Without a window, this is empty.
    prompt_tail: Vec<u32>,
}

/// One place in the text at which a token stands.
#[derive(Clone, Copy)]
enum Occurrence {
    InPrompt(u32),
    InOutput(u32),
}

impl Occurrence {
    fn token(self) -> u32 {
        match self {
            Self::InPrompt(token) | Self::InOutput(token) => token,
        }
    }

    /// Adds `change` to the count that this occurrence belongs to.
    fn count(self, edit: &mut TokenEdit, change: i32) {
        let count = match self {
            Self::InPrompt(_) => &mut edit.prompt_count,
            Self::InOutput(_) => &mut edit.count,
        };
        *count = count.saturating_add_signed(change);
    }
}

/// Makes an edit that leaves the token's logit as it is.
fn blank(token: u32) -> TokenEdit {
    TokenEdit { token, ..TokenEdit::default() }
}

fn has_effect(edit: &TokenEdit) -> bool {
    edit.count > 0 || edit.prompt_count > 0 || edit.bias != 0.0
}

impl History {
    pub(super) fn new(params: &SamplingParams) -> Self {
        let mut biases = params.logit_bias.clone();
        biases.extend(params.banned_tokens.iter().map(|&token| (token, f32::NEG_INFINITY)));
        let edits = biases.into_iter().map(|(token, bias)| TokenEdit { bias, ..blank(token) });
        let penalties = params.penalties();
        let sees_any = params.penalty_window != Some(0);
        let counts_prompt = sees_any && penalties.repetition != 1.0;
        let is_additive = penalties.frequency != 0.0 || penalties.presence != 0.0;
        Self {
            output: Vec::new(),
            edits: edits.collect(),
            counts_prompt,
            counts_output: counts_prompt || (sees_any && is_additive),
            window: params.penalty_window,
            prompt_tail: Vec::new(),
        }
    }

    pub(super) fn output(&self) -> &[u32] {
        &self.output
    }

    pub(super) fn edits(&self) -> &[TokenEdit] {
        &self.edits
    }

    /// Appends to the prompt, which stands before all of the output.
    pub(super) fn add_prompt(&mut self, prompt: &[u32]) {
        if !self.counts_prompt {
            return;
        }
        let mut seen = prompt;
        if let Some(window) = self.window {
            self.prompt_tail.extend(last(prompt, window));
            self.prompt_tail.drain(..self.prompt_tail.len().saturating_sub(window));
            // The new tokens may have pushed earlier ones out of the window, so the prompt's tokens
            // are all counted again.
            self.edits.iter_mut().for_each(|edit| edit.prompt_count = 0);
            self.edits.retain(has_effect);
            seen = last(&self.prompt_tail, window.saturating_sub(self.output.len()));
        }
        self.edits.extend(seen.iter().map(|&token| TokenEdit { prompt_count: 1, ..blank(token) }));
        // A stable sort leaves a token's existing edit first, and that is the one that stays.
        self.edits.sort_by_key(|edit| edit.token);
        self.edits.dedup_by(|later, kept| {
            let same = later.token == kept.token;
            kept.prompt_count = kept.prompt_count.saturating_add(u32::from(same));
            same
        });
        self.edits.shrink_to_fit();
    }

    pub(super) fn push(&mut self, token: u32) {
        for (occurrence, change) in self.effects_of(token, &[]) {
            self.count(occurrence, change);
        }
        self.output.push(token);
    }

    /// Removes the last token of the output, if there is one, and undoes its effects on the counts.
    pub(super) fn pop(&mut self) {
        let Some(token) = self.output.pop() else { return };
        for (occurrence, change) in self.effects_of(token, &[]) {
            self.count(occurrence, -change);
        }
    }

    /// Numbers the nodes of a tree in the order of a depth-first walk, and returns how the edits
    /// change along that walk.
    ///
    /// There are at most four changes for each draft, however deep the tree is: its token enters
    /// the penalty window and another leaves it, and both are undone when the walk returns.
    pub(super) fn walk_drafts(&self, nodes: &mut [Node<'_>]) -> Vec<EditChange> {
        let mut changes = Vec::new();
        if !self.counts_output || nodes.len() == 1 {
            return changes;
        }
        // This map holds the current edit of each token that the walk has changed.
        let mut current = HashMap::new();
        // `ancestors` leads from the root to the node at which the walk stands. Each entry is a
        // node and the number of its children visited so far. `path` has the drafts' tokens on that
        // way.
        let mut ancestors = vec![(0, 0)];
        let mut path = Vec::new();
        let mut visit = 1;
        let mut record = |token, path: &[u32], sign: i32, visit: usize| {
            for (occurrence, change) in self.effects_of(token, path) {
                let token = occurrence.token();
                let edit = current.entry(token).or_insert_with(|| self.edit_of(token));
                occurrence.count(edit, sign * change);
                changes.push(EditChange { edit: *edit, visit: visit as u64 });
            }
        };
        while visit < nodes.len()
            && let Some((node, visited)) = ancestors.last_mut()
        {
            if let Some(&(token, child)) = nodes[*node].children.get(*visited) {
                *visited += 1;
                record(token, &path, 1, visit);
                nodes[child].visit = visit;
                visit += 1;
                path.push(token);
                ancestors.push((child, 0));
            } else {
                ancestors.pop();
                path.pop().inspect(|&token| record(token, &path, -1, visit));
            }
        }
        // A stable sort keeps each token's changes in the order of the walk.
        changes.sort_by_key(|change| change.edit.token);
        changes
    }

    /// Returns the changes to the counts when `token` follows the output and then `drafts`: +1 for
    /// the token itself, and -1 for the occurrence that it pushes out of the window, if any.
    fn effects_of(
        &self,
        token: u32,
        drafts: &[u32],
    ) -> impl Iterator<Item = (Occurrence, i32)> + use<> {
        let entering = self.counts_output.then_some((Occurrence::InOutput(token), 1));
        let leaving = entering.and_then(|_| self.oldest_in_window(drafts));
        entering.into_iter().chain(leaving.map(|occurrence| (occurrence, -1)))
    }

    /// Returns the first occurrence in the window that ends with the output and then `drafts`, or
    /// `None` if there is no window or it is not full.
    fn oldest_in_window(&self, drafts: &[u32]) -> Option<Occurrence> {
        let text_len = self.prompt_tail.len() + self.output.len() + drafts.len();
        let at = text_len.checked_sub(self.window?)?;
        let Some(at) = at.checked_sub(self.prompt_tail.len()) else {
            return Some(Occurrence::InPrompt(self.prompt_tail[at]));
        };
        let token = self.output.get(at).or_else(|| drafts.get(at - self.output.len()));
        token.copied().map(Occurrence::InOutput)
    }

    /// Returns the index of the token's edit, or as an error the index at which it would be
    /// inserted.
    fn search(&self, token: u32) -> Result<usize, usize> {
        self.edits.binary_search_by_key(&token, |edit| edit.token)
    }

    fn edit_of(&self, token: u32) -> TokenEdit {
        self.search(token).map_or(blank(token), |at| self.edits[at])
    }

    /// Adds `change` to the occurrence's count, and keeps the token's edit only while it has an
    /// effect.
    fn count(&mut self, occurrence: Occurrence, change: i32) {
        let at = self.search(occurrence.token()).unwrap_or_else(|at| {
            self.edits.insert(at, blank(occurrence.token()));
            at
        });
        occurrence.count(&mut self.edits[at], change);
        if !has_effect(&self.edits[at]) {
            self.edits.remove(at);
        }
    }
}

/// The last `count` of `tokens`, or all if there are fewer.
fn last(tokens: &[u32], count: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(count)..]
}
