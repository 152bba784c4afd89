// The work of one block, from its queries to its output. The file reads best from the bottom up:
// `attend` picks the block's pieces, `attend_piece` loads a piece's queries and starts its copies,
// `mainloop` is the main loop, and `epilogue` writes the results.

// The kernel's buffers.
struct Operands {
    // [tokens, heads, HEAD_DIM]
    char *out;
    const char *queries;
    // [pages, 2, kv_heads, page_size, HEAD_DIM], with `page_bytes` from one page to the next.
    const char *cache;
    // [heads], if the layer has any.
    const char *sinks;
    // The step table, which starts with a `StepToken` for each token.
    const u32 *table;
    // The partial results of an item's tokens are [splits, tokens, heads, PARTIAL_PITCH], from
    // `WorkItem::first_partial` on.
    float *partials;
    // [tokens, heads]. The counter of a piece's first row counts the splits that have finished. All
    // counters are zero before a launch, and again after it.
    u32 *arrivals;

    INLINE const StepToken *tokens() const { return (const StepToken *)table; }
};

// The part of an item that one block takes: some of its rows for one key head. An item's rows are
// numbered `token * group + head`, so that any group size fills the tiles.
struct Piece {
    u32 kv_head;
    u32 first_row;
    u32 rows;
};

// Starts copying the piece's queries to shared memory, two threads to a row. Spare rows become zeros.
template <typename S>
INLINE void copy_queries(const TensorAttentionParams &p, const Operands &operands, const WorkItem &item, const Piece &piece) {
    NO_UNROLL for (u32 i = threadIdx.x / 2; i < S::ROWS; i += S::THREADS / 2) {
        const u32 row = piece.first_row + min(i, piece.rows - 1);
        const u32 token = item.first_token + row / p.group;
        const u32 head = piece.kv_head * p.group + row % p.group;
        const char *query = operands.queries + p.query_start + token * p.query_token_stride + head * p.query_head_stride;
        UNROLL for (int column_tile = 0; column_tile < S::HEAD_DIM / 16; column_tile++) {
            const u32 chunk = 2 * column_tile + threadIdx.x % 2;
            cp_async(smem_address(swizzled_offset<S>(i, chunk, S::QUERY_PITCH)), query + chunk * CHUNK, i >= piece.rows);
        }
    }
    cp_async_commit_group();
}

// The slots that a block walks. Every one of its rows sees the slots from `unmasked_begin` to
// `unmasked_end`, so those need no mask. That second range is not clipped to the first, and it is
// empty if its end comes before its beginning.
struct KeyRange {
    u32 begin, end;
    u32 unmasked_begin, unmasked_end;
};

// The main loop, which takes one tile of keys in each iteration. On entry, the queries have arrived
// in shared memory, and the copies of the first STAGES - 1 tiles have started.
template <typename S>
INLINE Sums<S> mainloop(const TensorAttentionParams &p, const Operands &operands, const WorkItem &item, const KeyRange &range,
                         TileCopier<S> &copier, const BlockRow *block_rows) {
    const u32 lane = threadIdx.x % WARP;
    const u32 warp = threadIdx.x / WARP;
    const u32 warp_row = warp % S::ROW_WARPS * 16 * S::ROW_TILES;
    const u32 key_warp = warp / S::ROW_WARPS;
    // Without a soft cap, the scale is applied in the same FMA that subtracts the maximum. With
    // one, `apply_softcap` applies it.
    const float scale = p.cap_factor == 0.0f ? p.query_factor : 1.0f;
    Sums<S> sums = {};
    EACH_ROW(r) { sums.max[r] = -INF; }

    u32 stage = 0;
    u32 free_stage = S::STAGES - 1;
    NO_UNROLL for (u32 tile = range.begin / S::TILE_KEYS * S::TILE_KEYS; tile < range.end; tile += S::TILE_KEYS) {
        if constexpr (S::ROW_WARPS == 1) {
            // A warp reads only the keys that it copied itself, so it waits for no other warp.
            __syncwarp(); // The lanes are done with the free stage.
            copier.copy_tile(free_stage);
            cp_async_wait_group<S::STAGES - 1>(); // This lane's part of the warp's keys has arrived.
            __syncwarp();                         // The other lanes' parts have arrived too.
        } else {
            cp_async_wait_group<S::STAGES - 2>(); // This thread's part of the tile has arrived.
            __syncthreads();                      // The whole tile has arrived, and the free stage is unused.
        }
        const u32 first_slot = tile + key_warp * S::KEYS;
        const u32 keys = smem_address(S::RING_AT + stage * S::STAGE_BYTES + key_warp * S::KEYS * S::PITCH);
        Scores<S> scores = compute_qk<S>(warp_row, keys);
        if constexpr (S::ROW_WARPS > 1) {
            // The copies start here, where the tensor cores are already busy.
            copier.copy_tile(free_stage);
        }
        if (p.cap_factor != 0.0f) {
            apply_softcap(scores, p);
        }
        if (first_slot < range.unmasked_begin || first_slot + S::KEYS > range.unmasked_end) {
            apply_mask(scores, operands.tokens(), item, block_rows + warp_row + lane / 4, first_slot, range.end);
        }
        update_max(sums, scores, scale);
        compute_pv(sums, scores, scale, keys + S::TILE_KEYS * S::PITCH);
        free_stage = stage;
        stage = stage + 1 == S::STAGES ? 0 : stage + 1;
    }
    return sums;
}

// Writes the piece's output, or its split's partial results. The last block to finish these rows then merges
// their splits, always in the order of the slots.
template <typename S>
INLINE void epilogue(const TensorAttentionParams &p, const Operands &operands, const WorkItem &item, const Piece &piece,
                         u32 first_split, u32 splits, Sums<S> &sums, const BlockRow *block_rows) {
    constexpr int STRIPS = S::HEAD_DIM / STRIP;
    const u32 lane = threadIdx.x % WARP;
    const u32 warp = threadIdx.x / WARP;
    const u32 heads = p.kv_heads * p.group;
    const u32 warp_row = warp % S::ROW_WARPS * 16 * S::ROW_TILES;
    const u32 key_warp = warp / S::ROW_WARPS;
    const u64 split_stride = u64(item.tokens) * heads * S::PARTIAL_PITCH;
    const auto split_partial = [&](u32 split, u32 output_row) {
        const u64 row = u64(item.first_partial) * heads + (output_row - item.first_token * heads);
        return operands.partials + split * split_stride + row * S::PARTIAL_PITCH;
    };

    // Passing the sums through shared memory merges the results of the warps that divided the keys,
    // and lets every thread store 16 bytes at once.
    float *warp_partials = (float *)shared;
    // The main loop ran ahead and filled the stages past the last tile with zeros. Those copies must
    // land before the ring's memory is used again.
    cp_async_wait_group<0>();
    __syncthreads(); // All warps are done with the queries and the ring.
    write_warp_partials(warp_partials + (key_warp * S::ROWS + warp_row + lane / 4) * S::PARTIAL_PITCH, sums);
    __syncthreads(); // The warps' partial results are written.
    for (u32 i = threadIdx.x; i < piece.rows * STRIPS; i += S::THREADS) {
        const u32 output_row = block_rows[i / STRIPS].output_row;
        const u32 column = i % STRIPS * STRIP;
        const float *partial = warp_partials + i / STRIPS * S::PARTIAL_PITCH;
        const Strip strip = S::KEY_WARPS == 1
                                ? read_strip<S>(partial, column)
                                : merge_strips<S, S::KEY_WARPS>(partial, S::ROWS * S::PARTIAL_PITCH, S::KEY_WARPS, column);
        if (splits == 1) {
            write_output<S>(p, operands.out, operands.sinks, output_row, column, strip);
        } else {
            write_strip<S>(split_partial(item.split, output_row), column, strip);
        }
    }
    if (splits == 1 || !arrives_last(operands.arrivals + block_rows[0].output_row, splits)) {
        return;
    }
    // Prefill has few splits, so its merge loads fewer at a time.
    constexpr int BATCH = S::ROW_WARPS > 1 ? 2 : 8;
    NO_UNROLL for (u32 i = threadIdx.x; i < piece.rows * STRIPS; i += S::THREADS) {
        const u32 output_row = block_rows[i / STRIPS].output_row;
        const u32 column = i % STRIPS * STRIP;
        const Strip strip = merge_strips<S, BATCH>(split_partial(first_split, output_row), split_stride, splits, column);
        write_output<S>(p, operands.out, operands.sinks, output_row, column, strip);
    }
}

// Computes one piece, unless none of its rows sees a key of the item's split.
template <typename S>
INLINE void attend_piece(const TensorAttentionParams &p, const Operands &operands, const WorkItem &item, const Piece &piece) {
    const u32 first_slot = item.first_slot + piece.first_row / p.group;
    const u32 last_slot = item.first_slot + (piece.first_row + piece.rows - 1) / p.group;
    // A window is counted from a token's position. That equals its slot, except for a draft in a
    // tree, whose position lies between `first_draft` and its slot. These bounds cover both cases
    // without loading any position.
    const u32 lowest_slot = window_start(min(first_slot, item.first_draft), p.window);
    const u32 first_split = lowest_slot / item.split_keys;
    const u32 last_split = last_slot / item.split_keys;
    if (item.split < first_split || item.split > last_split) {
        return;
    }
    KeyRange range;
    range.begin = max(lowest_slot, item.split * item.split_keys);
    range.end = item.split == last_split ? last_slot + 1 : (item.split + 1) * item.split_keys;
    range.unmasked_begin = window_start(last_slot, p.window);
    range.unmasked_end = min(first_slot + 1, item.first_draft);

    // The loads of the page numbers, the tokens and the queries are all issued before any is used,
    // so that their latencies overlap.
    const u32 *pages = page_table_of(operands.table, p.origins_at, item.sequence);
    const u32 first_copied = range.begin / S::TILE_KEYS * S::TILE_KEYS + threadIdx.x / WARP * S::COPIED_KEYS;
    TileCopier<S> copier = {p, operands.cache, pages, piece.kv_head, range.begin, range.end, first_copied};
    copier.look_up_pages();
    // Thread `i` describes row `i`. Rows past the end of the piece repeat its last row.
    const u32 own_row = piece.first_row + min(threadIdx.x, piece.rows - 1);
    const u32 own_token = item.first_token + own_row / p.group;
    const StepToken token = operands.tokens()[own_token];
    __syncthreads(); // The previous piece is done with shared memory.
    copy_queries<S>(p, operands, item, piece);
    UNROLL for (int stage = 0; stage < S::STAGES - 1; stage++) {
        copier.copy_tile(stage);
    }
    BlockRow *block_rows = (BlockRow *)(shared + S::BLOCK_ROWS_AT);
    if (threadIdx.x < S::ROWS) {
        const u32 output_row = own_token * (p.kv_heads * p.group) + piece.kv_head * p.group + own_row % p.group;
        block_rows[threadIdx.x] =
            BlockRow{item.first_slot + own_row / p.group, window_start(token.position, p.window), token.subtree_start, output_row};
    }
    cp_async_wait_group<S::STAGES - 1>(); // This thread's part of the queries has arrived.
    __syncthreads();                      // All queries have arrived, and `block_rows` is written.

    Sums<S> sums = mainloop<S>(p, operands, item, range, copier, block_rows);
    epilogue<S>(p, operands, item, piece, first_split, last_split - first_split + 1, sums, block_rows);
}

// The blocks go through the pieces of all items in a grid-stride loop. Any size of grid gives the
// same bits, and no block waits for another.
template <typename S> INLINE void attend(const TensorAttentionParams &p, const Operands &operands) {
    const WorkItem *items = (const WorkItem *)__builtin_assume_aligned(operands.table + p.items_at, 16);
    const u32 pieces_per_item = p.kv_heads * p.row_blocks;
    NO_UNROLL for (u32 index = blockIdx.x; index < p.item_room * pieces_per_item; index += gridDim.x) {
        const WorkItem item = items[index / pieces_per_item];
        // The list has room for `item_room` items, and its unused entries all come last.
        if (item.tokens == 0) {
            return;
        }
        // Later rows see more keys, so they start first.
        const u32 first_row = (p.row_blocks - 1 - index % pieces_per_item / p.kv_heads) * S::ROWS;
        if (first_row < item.tokens * p.group) {
            const u32 rows = min(S::ROWS, item.tokens * p.group - first_row);
            attend_piece<S>(p, operands, item, Piece{index % p.kv_heads, first_row, rows});
        }
    }
}
