//! Which steps a graph is trusted for.
//!
//! A replay that agrees with the pass shows only that the graph has not baked in those inputs that differ
//! from the captured step's. An input that has never differed is still in doubt.

use crate::kv_cache::{SequenceId, Step, StepSequence};

/// What a pass might bake into its graph.
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    tokens: &'a [u32],
    positions: &'a [u32],
    sequences: &'a [StepSequence],
}

impl<'a> Inputs<'a> {
    pub(super) fn of(tokens: &'a [u32], step: &'a Step<'_>) -> Self {
        Self { tokens, positions: step.host_positions(), sequences: step.sequences() }
    }

    fn values(self) -> impl Iterator<Item = u32> + 'a {
        self.tokens.iter().chain(self.positions).copied()
    }

    fn ids(self) -> impl Iterator<Item = SequenceId> + 'a {
        self.sequences.iter().map(|sequence| sequence.id)
    }
}

pub(super) struct Evidence {
    /// The captured tokens and then positions. Each becomes `None` once a check has had another.
    values: Vec<Option<u32>>,
    /// Likewise for the captured sequences, as a whole.
    sequences: Option<Vec<SequenceId>>,
}

impl Evidence {
    pub(super) fn captured_with(inputs: Inputs<'_>) -> Self {
        Self {
            values: inputs.values().map(Some).collect(),
            sequences: Some(inputs.ids().collect()),
        }
    }

    /// Whether a replay of these inputs needs no check.
    pub(super) fn covers(&self, inputs: Inputs<'_>) -> bool {
        let mut values = self.values.iter().zip(inputs.values());
        self.values.contains(&None)
            && values.all(|(doubted, value)| doubted.is_none_or(|doubted| doubted == value))
            && self.has_sequences_of(inputs)
    }

    /// Notes that a replay of these inputs agreed with the pass.
    pub(super) fn add(&mut self, inputs: Inputs<'_>) {
        for (doubted, value) in self.values.iter_mut().zip(inputs.values()) {
            doubted.take_if(|doubted| *doubted != value);
        }
        if !self.has_sequences_of(inputs) {
            self.sequences = None;
        }
    }

    fn has_sequences_of(&self, inputs: Inputs<'_>) -> bool {
        self.sequences.as_ref().is_none_or(|doubted| inputs.ids().eq(doubted.iter().copied()))
    }
}
