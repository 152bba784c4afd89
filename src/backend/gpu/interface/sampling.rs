//! The constants and parameters of the sampler's kernels.
//!
//! `ops/random_sample/selection.rs` defines levels, weights and masses, and `kernels/weights.h`
//! defines orders and ranks.

use super::WARP;

super::interface! {
    /// The number of adjacent logits that one lane takes.
    const LANE_LOGITS: usize = 8;
    /// The number of logits in a tile, which one warp takes.
    const TILE_LOGITS: usize = WARP * LANE_LOGITS;
    const METHOD_GREEDY: u32 = 0;
    const METHOD_BY_INDEX: u32 = 1;
    const METHOD_CLIPPED: u32 = 2;
    const METHOD_NUCLEUS: u32 = 3;
    // `ops/random_sample/gpu.rs` asserts that the next seven constants equal the CPU's.
    const LOWEST_LEVEL: f32 = -42.0;
    const BIASED_ROUNDER: f32 = 12_583_039.0;
    const EXP2_C5: f32 = 0.001_326_472_7;
    const EXP2_C4: f32 = 0.009_671_513;
    const EXP2_C3: f32 = 0.055_507_336;
    const EXP2_C2: f32 = 0.240_222_42;
    #[expect(clippy::approx_constant, reason = "the fit moves it away from ln 2")]
    const EXP2_C1: f32 = 0.693_147;
    const LOG2_E: f32 = std::f32::consts::LOG2_E;
    /// This stands in place of a token if the draft's probabilities are not a distribution.
    const BAD_PROBABILITIES: u32 = u32::MAX - 1;
    /// This stands in place of a `Sampler`'s token if the row holds a NaN.
    const NAN_IN_ROW: u32 = u32::MAX - 2;
    /// The number of `u32`s in a report before its alternatives: one for the token's logit, one for
    /// the maximum, and two for the mass.
    const REPORT_HEADER: usize = 4;
    ---

    /// How to draw one row's token. This is the kernels' form of a `Selection`.
    struct RowSelection {
        /// The random number, in units of 2⁻³².
        uniform: u64,
        /// Top-p, in units of 2⁻³², or 0 if it is off.
        top_p: u64,
        prescale: f32,
        scale: f32,
        min_level: f32,
        /// Top-k, or 0 if it is off.
        top_k: u32,
        method: u32,
        needs_masses: u32,
        /// The order of the row's highest logit. The host uploads 0, and the first kernel raises
        /// it.
        max_order: u32,
        /// The value that stands in place of the token if the row holds a NaN.
        nan_token: u32,
    }

    /// The masses and the highest logit of one tile, from which the draw finds the tiles to read.
    struct TileSummary {
        mass: u64,
        /// The mass of the tokens that min-p keeps.
        likely_mass: u64,
        max_order: u32,
        unused: u32,
    }

    struct RandomSampleParams for Portable random_sample(RandomSampleBuffers) {
        rows: u64,
        vocabulary: u64,
        /// The number of tiles in a row.
        tiles: u64,
        start: u64,
        row_stride: u64,
        stride: u64,
    }

    /// A request's bias for one token, and the counts that its penalties use.
    struct TokenEdit {
        token: u32,
        /// A bias of `-inf` bans the token.
        bias: f32,
        /// How often the penalties see the token in the output.
        count: u32,
        /// How often the penalties see the token in the prompt.
        prompt_count: u32,
    }

    /// An edit that replaces a token's earlier one, from the node numbered `visit` on in a
    /// depth-first walk of a request's drafts.
    struct EditChange {
        edit: TokenEdit,
        visit: u64,
    }

    struct Penalties {
        repetition: f32,
        frequency: f32,
        presence: f32,
        unused: u32,
    }

    /// A draft that rejection sampling tries.
    struct Trial {
        /// The row of the draft's probabilities that the token was drawn from.
        row: u64,
        token: u32,
        /// The random number that decides the trial. It is above 0, and at most 1.
        uniform: f32,
    }

    /// A list of `count` items in the upload table, from the word `start` on.
    struct TableRange {
        start: u64,
        count: u64,
    }

    /// The settings of one row of logits, which is one node of a request's tree.
    struct NodeSettings {
        penalties: Penalties,
        edits: TableRange,
        changes: TableRange,
        /// The node's number in the walk that `changes` follows.
        visit: u64,
        /// A list of `u32`s with a set bit for each allowed token. It is empty if all are allowed.
        mask: TableRange,
        trials: TableRange,
        /// The random number for the draw from the residual, in units of 2⁻³².
        residual_uniform: u64,
        /// Where the row's report starts in the output, or 0 if it has none.
        report: u64,
        alternatives: u32,
        vocabulary: u32,
    }

    /// The summary of a tile's unprocessed logits, for log-probabilities.
    struct RawTile {
        /// The tile's best rank that has not been reported yet.
        rank: u64,
        mass: u64,
    }

    struct NextTokensParams for Portable next_tokens(NextTokensBuffers) {
        /// The launch's input: the logits, or the draft's probabilities.
        input: RandomSampleParams,
        /// The offset of the rows' `NodeSettings` in the upload table, in words.
        nodes: u64,
        /// The byte offset of the `RawTile`s in scratch memory.
        raw_tiles: u64,
        /// The byte offset of the processed rows in scratch memory.
        processed: u64,
    }
}

super::declare_buffers! {
    struct RandomSampleBuffers {
        logits: Read<char>,
        selections: Aliased<RowSelection>,
        tiles: Aliased<TileSummary>,
        tokens: Aliased<u32>,
    }

    struct NextTokensBuffers {
        input: Read<char>,
        table: Aliased<u64>,
        scratch: Aliased<char>,
        result: Aliased<u32>,
    }
}
