// From the cache to shared memory, and from there to a warp's fragments.

// Copies a warp's share of one tile after another.
template <typename S> struct TileCopier {
    const TensorAttentionParams &p;
    const char *cache;
    // The page numbers of the sequence.
    const u32 *pages;
    u32 kv_head;
    // Slots outside this range may hold NaN, so they become zeros.
    u32 begin, end;
    // The first slot of the warp's share of the next tile.
    u32 slot;
    // Where each run of that share starts.
    u32 page[S::RUNS], slot_in_page[S::RUNS];

    // This runs a tile ahead, so that no copy waits for its page's number.
    INLINE void look_up_pages() {
        UNROLL for (int run = 0; run < S::RUNS; run++) {
            const u32 first = min(slot + run * S::RUN, (end - 1) / S::RUN * S::RUN);
            const u32 index = __umul64hi(first, p.page_reciprocal);
            page[run] = __ldg(pages + index);
            slot_in_page[run] = first - index * p.page_size;
        }
    }

    // Past the last tile this writes only zeros. It has no branch, so that the compiler can interleave the
    // copies with the products before them.
    INLINE void copy_tile(u32 stage) {
        constexpr int CHUNKS = S::ROW_BYTES / CHUNK;
        const u32 lane = threadIdx.x % WARP, warp_key = threadIdx.x / WARP * S::COPIED_KEYS;
        const u32 keys_per_page = p.kv_heads * p.page_size;
        const u32 tile = shared_address(S::RING_AT + stage * S::STAGE_BYTES);
        // Each whole row before the lane's chunk adds one chunk of padding.
        const u32 padded_start = tile + warp_key * S::PITCH + (lane + lane / CHUNKS) * CHUNK;
        const u32 keys_past_begin = slot + lane / CHUNKS - begin;
        UNROLL for (int run = 0; run < S::RUNS; run++) {
            const u32 in_page = (kv_head * p.page_size + slot_in_page[run]) * S::ROW_BYTES + lane * CHUNK;
            const char *keys = cache + u64(page[run]) * p.page_bytes + in_page;
            const char *values = keys + u64(keys_per_page) * S::ROW_BYTES;
            UNROLL for (int chunk = 0; chunk < S::RUN * CHUNKS; chunk += WARP) {
                // `key` counts from the lane's first key. It is a constant, unless rows straddle the warp's chunks.
                const u32 key = run * S::RUN + (WARP % CHUNKS ? (chunk + lane) / CHUNKS - lane / CHUNKS : chunk / CHUNKS);
                const u32 to = S::PADDED ? padded_start + (run * S::RUN * CHUNKS + chunk + key) * CHUNK
                                         : tile + moved_by<S>(chunk_offset<S>(warp_key + lane / CHUNKS, lane % CHUNKS),
                                                              chunk_offset<S>(key, 0));
                // A slot before `begin` wraps around, so one comparison tests both ends.
                const bool outside = keys_past_begin + key >= end - begin;
                copy_async(to, keys + chunk * CHUNK, outside);
                copy_async(to + S::TILE_KEYS * S::PITCH, values + chunk * CHUNK, outside);
            }
        }
        slot += S::TILE_KEYS;
        look_up_pages();
        commit_copies();
    }
};

// Each of the loads below gives 16 × 16 elements, from column `16 * column_tile` on.
//
// FP8 is loaded as if two bytes were one element, and widened in registers. A lane then has four adjacent
// columns of a key, so the queries' columns are taken in the same order. Of the values it has two adjacent
// columns, which go to different operands.

// The queries from `row` on, as a left operand.
template <typename S> INLINE void load_queries(u32 (&left)[4], u32 row, int column_tile) {
    const u32 lane = threadIdx.x % WARP;
    if constexpr (S::FP8) {
        const char *columns = shared + (row + lane / 4) * S::QUERY_PITCH + 2 * CHUNK * column_tile + lane % 4 * 8;
        const uint2 upper = *(const uint2 *)columns, lower = *(const uint2 *)(columns + 8 * S::QUERY_PITCH);
        left[0] = upper.x, left[1] = lower.x, left[2] = upper.y, left[3] = lower.y;
    } else {
        const u32 own = chunk_offset<S>(lane % 16, lane / 16);
        load_blocks(left, shared_address(row * S::PITCH + moved_by<S>(own, 2 * CHUNK * column_tile)));
    }
}

// The keys from `16 * key_tile` on, as two right operands of 8 keys each.
template <typename S> INLINE void load_keys(u32 (&right)[4], u32 keys, int key_tile, int column_tile) {
    const u32 lane = threadIdx.x % WARP;
    if constexpr (S::FP8) {
        u32 words[2];
        load_blocks(words, keys + chunk_offset<S>(16 * key_tile + lane % 16, column_tile));
        UNROLL for (int i = 0; i < 4; i++) {
            right[i] = widen_fp8<typename S::Core>(words[i / 2], i % 2 * 2, i % 2 * 2 + 1);
        }
    } else {
        const u32 own = chunk_offset<S>(lane % 8 + lane / 16 * 8, lane / 8 % 2);
        load_blocks(right, keys + 16 * key_tile * S::PITCH + moved_by<S>(own, 2 * CHUNK * column_tile));
    }
}

// The values of those keys, as two right operands of 8 columns each. With FP8, those are the even columns and
// the odd ones.
template <typename S> INLINE void load_values(u32 (&right)[4], u32 values, int key_tile, int column_tile) {
    const u32 lane = threadIdx.x % WARP;
    if constexpr (S::FP8) {
        u32 words[2];
        load_transposed_blocks(words, values + chunk_offset<S>(16 * key_tile + lane % 16, column_tile));
        UNROLL for (int i = 0; i < 4; i++) {
            right[i] = widen_fp8<typename S::Core>(words[i % 2], i / 2, i / 2 + 2);
        }
    } else {
        const u32 own = chunk_offset<S>(lane % 16, lane / 16);
        load_transposed_blocks(right, values + 16 * key_tile * S::PITCH + moved_by<S>(own, 2 * CHUNK * column_tile));
    }
}
