//! The small records of a request. `gpu.rs` converts them to the structs that the kernels read.

/// The failure code that replaces a token if a row of the drafts' probabilities is no distribution:
/// it has a value outside 0 to 1, or no mass.
pub(crate) const BAD_PROBABILITIES: u32 = u32::MAX - 1;
/// The failure code that replaces a token if the row of logits holds a NaN.
pub(crate) const NAN_IN_ROW: u32 = u32::MAX - 2;

/// A request's bias for one token, and how often the token has occurred.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct TokenEdit {
    pub(crate) token: u32,
    /// A bias of `-inf` bans the token.
    pub(crate) bias: f32,
    /// How often the penalties see the token in the output.
    pub(crate) count: u32,
    /// How often the penalties see the token in the prompt.
    pub(crate) prompt_count: u32,
}

/// The edit that a token has from one node on, in a depth-first walk of a request's drafts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EditChange {
    pub(crate) edit: TokenEdit,
    /// The first node that has this edit, by its number in the walk.
    pub(crate) visit: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Penalties {
    pub(crate) repetition: f32,
    pub(crate) frequency: f32,
    pub(crate) presence: f32,
}

/// A draft that rejection sampling tries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trial {
    /// The row of the draft's probabilities from which the token was drawn.
    pub(crate) row: u64,
    pub(crate) token: u32,
    /// The random number that decides the trial. It is above 0, and at most 1.
    pub(crate) uniform: f32,
}
