//! For the attention kernels. Fields that end in `_at` count 32-bit words of the step's table.

use super::HeadStrides;

super::interface! {
    /// The queries that the plain kernel gives one warp, and how many if a head has more than 256 elements.
    const ROWS_PER_WARP: usize = 8;
    const WIDEST_ROWS_PER_WARP: usize = 4;
    /// The threads of a block on tensor cores.
    const ATTENTION_THREADS: usize = 128;
    /// On tensor cores, the size of a page is a multiple of this.
    const PAGE_MULTIPLE: usize = 16;
    /// On tensor cores, the keys of a split are a multiple of this.
    const SPLIT_MULTIPLE: usize = 64;
    /// On tensor cores, a partial result has this many floats after its sums.
    const PARTIAL_TAIL: usize = 8;
    ---

    /// The step's table starts with one of these for each token.
    struct StepToken {
        position: u32,
        /// See `Packing::subtrees`.
        subtree_start: u32,
        subtree_end: u32,
        /// Where the token stands in its sequence.
        slot: u32,
    }

    /// What the plain kernel needs to know about a token.
    struct TokenWork {
        /// The tokens of its sequence in this step.
        first_token: u32,
        end_token: u32,
        /// Where its sequence stands among the step's.
        sequence: u32,
        /// The token has one item for each of its splits, from this one on.
        first_item: u32,
        splits: u32,
        split_keys: u32,
    }

    struct WorkCounts {
        items: u32,
        /// The tokens that have more than one split.
        split_tokens: u32,
    }

    /// What makes a row's result of its sums.
    struct Finish {
        /// These two are in elements.
        sink_start: u64,
        sink_stride: u64,
        sink_format: u64,
        has_sinks: u32,
        value_scale: f32,
    }

    /// Where the plain kernel's lists are.
    struct PlainLists {
        counts_at: u32,
        token_work_at: u32,
        /// This list has each item's token.
        items_at: u32,
        split_tokens_at: u32,
    }

    struct AttentionParams for Portable attention(
        out: New<char>, q: Read<char>, cache: Read<char>, sinks: Read<char>, table: Read<u32>,
        partials: New<float>
    ) {
        lists: PlainLists,
        finish: Finish,
        queries: HeadStrides,
        keys: HeadStrides,
        to_values: u64,
        /// The format of the queries and the output.
        format: u64,
        /// Each sequence's origin in the layer's list of pages.
        origins_at: u32,
        page_size: u32,
        head_dim: u32,
        kv_heads: u32,
        /// The query heads of one key head.
        group: u32,
        /// A block takes several tokens of a small group, and a large group takes several blocks.
        tokens_per_block: u32,
        blocks_per_group: u32,
        /// The size of the grid.
        blocks: u32,
        window: u32,
        /// See `Scoring::factors`. A cap of 0 is off.
        query_factor: f32,
        cap_factor: f32,
        unused: u32,
    }

    /// Consecutive new tokens of one sequence, over one split of its keys, for tensor cores. Nothing
    /// here depends on the layer, and only the offsets depend on other sequences.
    struct WorkItem {
        first_token: u32,
        /// An item without tokens ends its list.
        tokens: u32,
        first_slot: u32,
        /// The slot of the sequence's first draft, or its length if it has none.
        first_draft: u32,
        /// Where the sequence stands among the step's.
        sequence: u32,
        /// The item covers the keys from `split * split_keys` on.
        split: u32,
        split_keys: u32,
        /// Where the `[splits, tokens]` partial results of these tokens start.
        first_partial: u32,
    }

    /// Blocks hand partial results to each other, so the compiler must not take that buffer for private.
    struct TensorAttentionParams for Sm80 tensor_attention(
        out: New<char>, queries: Read<char>, cache: Read<char>, sinks: Read<char>, table: Read<u32>,
        partials: Aliased<float>, arrivals: Aliased<u32>
    ) {
        /// These five are in bytes, and multiples of 16.
        query_start: u64,
        query_token_stride: u64,
        query_head_stride: u64,
        cache_start: u64,
        page_bytes: u32,
        unused: u32,
        finish: Finish,
        /// `u64::MAX / page_size + 1`, whose product with any `u32` has the exact quotient in its high half.
        page_reciprocal: u64,
        items_at: u32,
        /// The room in the list of items.
        item_room: u32,
        /// Enough blocks for the rows of the item with most tokens.
        row_blocks: u32,
        /// Each sequence's origin in the layer's list of pages.
        origins_at: u32,
        kv_heads: u32,
        group: u32,
        page_size: u32,
        window: u32,
        /// See `Scoring::factors`. A cap of 0 is off, and then the first factor is above 0, since it
        /// multiplies `-inf`.
        query_factor: f32,
        cap_factor: f32,
    }
}
