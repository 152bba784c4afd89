// Applies a row's biases, penalties and mask, bit for bit as src/ops/next_tokens/request.rs does.
//
// One warp takes each tile, and leaves the processed logits in scratch memory as f32. It also
// records the tile's maximum, so this kernel takes the place of `find_maxima`. The other kernels of
// random_sample.h then draw from the processed copy.
//
//   upload table   [ a `RowSelection` per row | edits, changes, masks, trials | `NodeSettings` ]
//   scratch        [ a `TileSummary` per tile | a `RawTile` per tile | processed rows ]

template <typename T> INLINE GLOBAL const T *items_of(GLOBAL const u64 *table, GLOBAL const TableRange &range) {
    return (GLOBAL const T *)(table + range.start);
}

INLINE GLOBAL const NodeSettings &node_of(UNIFORM NextTokensParams &p, GLOBAL const u64 *table, u64 row) {
    return ((GLOBAL const NodeSettings *)(table + p.nodes))[row];
}

// A row of the input logits, without any padding past its request's vocabulary.
INLINE Row raw_row(UNIFORM NextTokensParams &p, GLOBAL const NodeSettings &node, u64 row) {
    return Row{p.input.start + row * p.input.row_stride, p.input.stride, node.vocabulary};
}

// A row of processed logits in scratch memory. It is padded to whole tiles.
INLINE Row processed_row(UNIFORM NextTokensParams &p, u64 row) {
    return Row{p.processed / 4 + row * p.input.tiles * TILE_LOGITS, 1, p.input.tiles * TILE_LOGITS};
}

// Applies a token's bias and penalties to its logit. The only product that feeds a sum is fused
// explicitly, so no compiler can round it differently.
INLINE float edited(float logit, GLOBAL const TokenEdit &edit, GLOBAL const Penalties &penalties) {
    const float biased = logit + edit.bias;
    const float repetition = (edit.count | edit.prompt_count) != 0 ? penalties.repetition : 1.0f;
    const float repeated = biased > 0.0f ? biased / repetition : biased * repetition;
    const float presence = edit.count != 0 ? penalties.presence : 0.0f;
    const float penalised = fma(-penalties.frequency, float(edit.count), repeated) - presence;
    return edit.bias == -INF ? -INF : penalised;
}

// Overwrites the logits in `pack` whose tokens have an edit. The pack starts at token `at`. The
// edits are sorted by token, so a binary search finds the first that can apply.
INLINE void apply_edits(LOCAL Pack<LANE_LOGITS> &pack, Pack<LANE_LOGITS> raw, u32 at, GLOBAL const u64 *table,
                        GLOBAL const TableRange &range, GLOBAL const Penalties &penalties) {
    GLOBAL const TokenEdit *edits = items_of<TokenEdit>(table, range);
    const u32 count = u32(range.count);
    u32 next = 0;
    for (u32 end = count; next < end;) {
        const u32 middle = next + (end - next) / 2;
        if (edits[middle].token < at) {
            next = middle + 1;
        } else {
            end = middle;
        }
    }
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
        if (next < count && edits[next].token == at + i) {
            pack.values[i] = edited(raw.values[i], edits[next++], penalties);
        }
    }
}

// Returns the index of the first change from `begin` to `end` that comes after `(token, visit)`.
// The changes are sorted by token, and then by visit.
INLINE u32 first_change_after(GLOBAL const EditChange *changes, u32 begin, u32 end, u32 token, u64 visit) {
    while (begin < end) {
        const u32 middle = begin + (end - begin) / 2;
        const u32 found = changes[middle].edit.token;
        if (found < token || (found == token && changes[middle].visit <= visit)) {
            begin = middle + 1;
        } else {
            end = middle;
        }
    }
    return begin;
}

// Overwrites the logits in `pack` whose edits the drafts have changed. Each token gets its last
// change up to the node's visit.
INLINE void apply_changes(LOCAL Pack<LANE_LOGITS> &pack, Pack<LANE_LOGITS> raw, u32 at, GLOBAL const u64 *table,
                          GLOBAL const NodeSettings &node) {
    GLOBAL const EditChange *changes = items_of<EditChange>(table, node.changes);
    const u32 count = u32(node.changes.count);
    // No change belongs to the root, whose visit is 0.
    const u32 begin = first_change_after(changes, 0, count, at, 0);
    const u32 end = first_change_after(changes, begin, count, at + LANE_LOGITS, 0);
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
        const u32 after = first_change_after(changes, begin, end, at + i, node.visit);
        if (after > begin && changes[after - 1].edit.token == at + i) {
            pack.values[i] = edited(raw.values[i], changes[after - 1].edit, node.penalties);
        }
    }
}

// Returns the best, that is the lowest, of the lanes' ranks. It takes two 32-bit reductions: one
// for the highest order, and one for the lowest token that has that order.
INLINE u64 warp_reduce_best_rank(u64 own) {
    const u32 own_order = ~u32(own >> 24);
    const u32 order = warp_reduce_max(own_order);
    return rank_of(order, ~warp_reduce_max(own_order == order ? ~u32(own) & 0xffffffu : 0u) & 0xffffffu);
}

// Returns the best rank in the warp's tile that is at least `first`, or `LAST_RANK` if none is.
INLINE u64 best_rank_from(u64 first, Pack<LANE_LOGITS> pack, u32 at) {
    u64 best = LAST_RANK;
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
        const u64 rank = rank_of(order_of(pack.values[i]), at + i);
        best = rank >= first && rank < best ? rank : best;
    }
    return warp_reduce_best_rank(best);
}

INLINE float logit_of_rank(u64 rank) { return logit_of(~u32(rank >> 24)); }

// Returns `1 + exp(gap)` for a `gap` of 0 or less. Floats from 1 to 2 lie 2^-23 apart, so the
// result's bits less those of 1.0 are `exp(gap)` as an integer, in units of 2^-23.
INLINE float one_plus_exp(float gap) {
    const float x = fmax(LOWEST_LEVEL, gap);
    const float rounded = fma(x, LOG2_E, BIASED_ROUNDER);
    const float r = fma(x, LOG2_E, BIASED_ROUNDER - rounded);
    return fma(exp2_of_fraction(r), uint_as_float(float_as_uint(rounded) << 23), 1.0f);
}

// Records the best rank and the mass of a tile's unprocessed logits, for logprobs.h. The mass is
// relative to the tile's own maximum, as src/ops/next_tokens/report.rs defines it.
INLINE void summarise_raw_tile(Thread self, Pack<LANE_LOGITS> raw, u32 at, GLOBAL RawTile &tile) {
    const u64 best = best_rank_from(0, raw, at);
    const float max = logit_of_rank(best);
    u32 mass = 0;
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
        mass += float_as_uint(one_plus_exp(raw.values[i] - max)) - float_as_uint(1.0f);
    }
    mass = warp_reduce_sum(mass);
    if (self.lane == 0) {
        tile.rank = best, tile.mass = max > -INF && max < INF ? mass : 0;
    }
}

template <typename T>
INLINE void process_tile(Thread self, UNIFORM NextTokensParams &p, GLOBAL const char *logits, GLOBAL u64 *table,
                         GLOBAL char *scratch) {
    const u64 tile = u64(self.block) * (self.count / WARP) + self.warp;
    u64 row = tile;
    const u32 at = u32(divmod(row, p.input.tiles)) * TILE_LOGITS + self.lane * LANE_LOGITS;
    if (row >= p.input.rows) {
        return;
    }
    GLOBAL const NodeSettings &node = node_of(p, table, row);
    const Pack<LANE_LOGITS> raw = load_pack<T, LANE_LOGITS>(logits, raw_row(p, node, row), at, -INF);
    if (node.report != 0) {
        summarise_raw_tile(self, raw, at, ((GLOBAL RawTile *)(scratch + p.raw_tiles))[tile]);
    }
    Pack<LANE_LOGITS> pack = raw;
    apply_edits(pack, raw, at, table, node.edits, node.penalties);
    apply_changes(pack, raw, at, table, node);
    const u32 allowed = at / 32 < node.mask.count ? items_of<u32>(table, node.mask)[at / 32] >> (at % 32) : ~0u;
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
        const float masked = (allowed >> i & 1) != 0 ? pack.values[i] : -INF;
        // A NaN fails its row even where it is masked or banned.
        pack.values[i] = order_of(raw.values[i]) == NAN_ORDER ? raw.values[i] : masked;
    }
    store_pack<F32, LANE_LOGITS>(scratch, processed_row(p, row), at, pack);
    record_maximum(self, pack, ((GLOBAL RowSelection *)table)[row], ((GLOBAL TileSummary *)scratch)[tile]);
}
