//! A request's output, and the few tokens whose logits its settings change.

use super::SamplingParams;
use crate::ops::next_tokens::TokenEdit;

#[derive(Clone, Debug)]
pub(super) struct History {
    output: Vec<u32>,
    /// One per token that is biased, banned or penalised, in ascending order. Kernels read this as it
    /// is, so a step costs no more than the distinct tokens.
    edits: Vec<TokenEdit>,
    counts_prompt: bool,
    counts_output: bool,
}

fn search(edits: &[TokenEdit], token: u32) -> Result<usize, usize> {
    edits.binary_search_by_key(&token, |edit| edit.token)
}

fn blank(token: u32) -> TokenEdit {
    TokenEdit { token, ..TokenEdit::default() }
}

/// Counts `token` once more, starting from `otherwise` if it has no edit yet.
fn count(edits: &mut Vec<TokenEdit>, token: u32, otherwise: TokenEdit) {
    let at = search(edits, token).unwrap_or_else(|at| {
        edits.insert(at, otherwise);
        at
    });
    edits[at].count += 1;
}

impl History {
    pub(super) fn new(params: &SamplingParams) -> Self {
        let mut biases = params.logit_bias.clone();
        biases.extend(params.banned_tokens.iter().map(|&token| (token, f32::NEG_INFINITY)));
        let edits = biases.into_iter().map(|(token, bias)| TokenEdit { bias, ..blank(token) });
        let penalties = params.penalties();
        let counts_prompt = penalties.repetition != 1.0;
        let counts_output =
            counts_prompt || penalties.frequency != 0.0 || penalties.presence != 0.0;
        Self { output: Vec::new(), edits: edits.collect(), counts_prompt, counts_output }
    }

    pub(super) fn output(&self) -> &[u32] {
        &self.output
    }

    pub(super) fn edits(&self) -> &[TokenEdit] {
        &self.edits
    }

    pub(super) fn add_prompt(&mut self, prompt: &[u32]) {
        if !self.counts_prompt {
            return;
        }
        self.edits.extend(prompt.iter().map(|&token| TokenEdit { in_prompt: 1, ..blank(token) }));
        // A stable sort leaves a token's existing edit first, and that is the one that stays.
        self.edits.sort_by_key(|edit| edit.token);
        self.edits.dedup_by(|later, kept| {
            let same = later.token == kept.token;
            kept.in_prompt |= u32::from(same);
            same
        });
        self.edits.shrink_to_fit();
    }

    pub(super) fn push(&mut self, token: u32) {
        self.output.push(token);
        if self.counts_output {
            count(&mut self.edits, token, blank(token));
        }
    }

    pub(super) fn pop(&mut self) {
        if let Some(token) = self.output.pop()
            && self.counts_output
            && let Ok(at) = search(&self.edits, token)
        {
            let edit = &mut self.edits[at];
            edit.count -= 1;
            if edit.count == 0 && edit.in_prompt == 0 && edit.bias == 0.0 {
                self.edits.remove(at);
            }
        }
    }

    /// The edits that differ from the request's own once the drafts of `path`, and then `token`, are
    /// in the output.
    pub(super) fn extend_path(&self, path: &[TokenEdit], token: u32) -> Vec<TokenEdit> {
        let mut path = path.to_vec();
        if self.counts_output {
            let own = search(&self.edits, token).map_or(blank(token), |at| self.edits[at]);
            count(&mut path, token, own);
        }
        path
    }
}
