//! For the kernels that write and read a cache.

super::interface! {
    const TOKENS_PER_THREAD: usize = 4;
    const KEYS_PER_SPLIT: usize = 128;
    /// The queries that attention gives one warp, and how many if a head has more than 256 elements.
    const ROWS_PER_WARP: usize = 8;
    const WIDEST_ROWS_PER_WARP: usize = 4;
    ---

    /// The start and strides of `[outer, heads, tokens, head_dim]`, in the kernel's units.
    struct HeadStrides {
        start: u64,
        outer: u64,
        head: u64,
        token: u64,
        element: u64,
    }

    struct CachePlace {
        page: u64,
        slot: u64,
    }

    /// The keys or the values.
    struct ScatterHalf {
        from: HeadStrides,
        to: HeadStrides,
        /// How many threads share a row.
        pieces: u64,
        /// These two matter only when converting. The format is that of the new rows.
        head_dim: u64,
        format: u64,
    }

    struct ScatterParams for scatter with 5 buffers {
        keys: ScatterHalf,
        values: ScatterHalf,
        key_blocks: u64,
        runs: u64,
        heads: u64,
        tokens: u64,
    }

    struct CacheLayer {
        keys: HeadStrides,
        to_values: u64,
        heads: u64,
        /// In a row.
        units: u64,
        /// Layers may differ in dtype and alignment, so each has its own.
        unit_bytes: u64,
    }

    struct SlotMove {
        to: CachePlace,
        from: CachePlace,
        swap: u64,
    }

    struct KeepAcceptedParams for keep_accepted with 2 buffers {
        first_layer: u64,
        sequences: u64,
        blocks_per_sequence: u64,
        /// In words from the start of the table.
        ends_at: u64,
        moves_at: u64,
    }

    struct StepToken {
        /// In its sequence.
        slot: u32,
        /// See `Packing::subtrees`.
        subtree_start: u32,
        subtree_end: u32,
        /// These three are its sequence's.
        first_token: u32,
        end_token: u32,
        first_page: u32,
        /// An item of attention is one token over one split of the keys.
        first_item: u32,
        splits: u32,
    }

    /// Where a step's table has its lists, in 32-bit words, and how long some are.
    struct StepOffsets {
        tokens_at: u64,
        positions_at: u64,
        pages_at: u64,
        /// Each item's token.
        items_at: u64,
        split_tokens_at: u64,
        items: u64,
        split_items: u64,
        split_tokens: u64,
    }

    struct AttentionParams for attention with 5 buffers {
        step: StepOffsets,
        queries: HeadStrides,
        keys: HeadStrides,
        to_values: u64,
        /// Of the queries and the output.
        format: u64,
        page_size: u32,
        head_dim: u32,
        kv_heads: u32,
        /// The query heads of one key head.
        group: u32,
        /// A block takes several tokens of a small group, and a large group takes several blocks.
        tokens_per_block: u32,
        blocks_per_group: u32,
        window: u32,
        /// See `Scoring::factors`. A cap of 0 is off.
        query_factor: f32,
        cap_factor: f32,
        unused: u32,
    }
}
