//! For the sampler's kernels.

use super::WARP;

super::interface! {
    const LANE_LOGITS: usize = 8;
    const TILE_LOGITS: usize = WARP * LANE_LOGITS;
    const METHOD_GREEDY: u32 = 0;
    const METHOD_BY_INDEX: u32 = 1;
    const METHOD_CLIPPED: u32 = 2;
    const METHOD_NUCLEUS: u32 = 3;
    // The sampler's plan asserts that these are the CPU's.
    const LOWEST_LEVEL: f32 = -42.0;
    const BIASED_ROUNDER: f32 = 12_583_039.0;
    const EXP2_C5: f32 = 0.001_326_472_7;
    const EXP2_C4: f32 = 0.009_671_513;
    const EXP2_C3: f32 = 0.055_507_336;
    const EXP2_C2: f32 = 0.240_222_42;
    #[expect(clippy::approx_constant, reason = "the fit moves it away from ln 2")]
    const EXP2_C1: f32 = 0.693_147;
    const LOG2_E: f32 = std::f32::consts::LOG2_E;
    /// In place of a token, if the draft's probabilities are no distribution.
    const BAD_PROBABILITIES: u32 = u32::MAX - 1;
    /// In place of a `Sampler`'s token, if the row holds a NaN.
    const NAN_IN_ROW: u32 = u32::MAX - 2;
    /// The words of a report before its alternatives: the token's logit, the maximum, and a mass.
    const REPORT_HEADER: usize = 4;
    ---

    struct RowSelection {
        /// These two are in units of 2⁻³². A `top_p` of 0 is off.
        uniform: u64,
        top_p: u64,
        prescale: f32,
        scale: f32,
        min_level: f32,
        /// 0 is off.
        top_k: u32,
        method: u32,
        needs_masses: u32,
        /// 0 at first, and raised by the first kernel.
        max_order: u32,
        /// What stands in place of the token if the row holds a NaN.
        nan_token: u32,
    }

    struct TileSummary {
        mass: u64,
        /// Of the tokens that min-p keeps.
        likely_mass: u64,
        max_order: u32,
        unused: u32,
    }

    struct RandomSampleParams for Portable random_sample(
        logits: Read<char>, selections: Aliased<RowSelection>, tiles: Aliased<TileSummary>,
        tokens: Aliased<u32>
    ) {
        rows: u64,
        vocabulary: u64,
        /// In a row.
        tiles: u64,
        start: u64,
        row_stride: u64,
        stride: u64,
    }

    /// What a request holds for or against one token.
    struct TokenEdit {
        token: u32,
        /// `-inf` bans the token.
        bias: f32,
        /// How often the penalties see the token in the output, and in the prompt.
        count: u32,
        in_prompt: u32,
    }

    /// A token's edit from one node on, in a depth-first walk of a request's drafts.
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
        /// Of the draft's probabilities.
        row: u64,
        token: u32,
        /// Above 0, and at most 1.
        uniform: f32,
    }

    /// Items of the table, from the word `start` on.
    struct TableRange {
        start: u64,
        count: u64,
    }

    struct NodeSettings {
        penalties: Penalties,
        edits: TableRange,
        changes: TableRange,
        visit: u64,
        /// Empty if every token is allowed.
        mask: TableRange,
        trials: TableRange,
        /// In units of 2⁻³².
        residual_uniform: u64,
        /// Where the row's report starts in the output, or 0 if it has none.
        report: u64,
        alternatives: u32,
        vocabulary: u32,
    }

    /// Of a tile's unprocessed logits.
    struct RawTile {
        /// The best that has not been reported.
        rank: u64,
        mass: u64,
    }

    struct NextTokensParams for Portable next_tokens(
        input: Read<char>, table: Aliased<u64>, scratch: Aliased<char>, result: Aliased<u32>
    ) {
        /// The launch's input: the logits, or the draft's probabilities.
        input: RandomSampleParams,
        /// A word of the table.
        nodes: u64,
        /// These two are bytes of the scratch.
        raw_tiles: u64,
        processed: u64,
    }
}
