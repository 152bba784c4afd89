// The multistage `cp.async` pipeline that feeds the tensor cores, as in CUTLASS and FlashInfer:
//
//   paged cache --cp.async--> ring of swizzled tiles in shared memory --ldmatrix--> `mma` fragments
//
// `TileCopier` is the first arrow. Each warp copies COPIED_KEYS consecutive keys of every tile, and
// their values. It does so in runs of RUN keys, which lie in one page and so are contiguous. One
// `cp.async` of the warp moves 32 consecutive chunks of 16 bytes, one for each lane. For heads of 128
// in bf16, a key has 16 chunks, so that is two keys:
//
//   lane           0  1  ...  15 | 16  17  ...  31
//   first copy     key 0         | key 1
//   second copy    key 2         | key 3
//
// `load_queries`, `load_keys` and `load_values` are the second arrow. A whole warp calls them, and
// each lane gives `ldmatrix` the address of one row of an 8 × 8 block. tiling.cuh has the swizzle,
// which keeps those rows in different banks.

// Copies one warp's part of each tile to shared memory, one tile for each call of `copy_tile`.
template <typename S> struct TileCopier {
    const TensorAttentionParams &p;
    const char *cache;
    // The page numbers of the sequence.
    const u32 *pages;
    u32 kv_head;
    // Slots outside this range may hold NaN, so they become zeros.
    u32 begin, end;
    // The first slot of the warp's part of the next tile.
    u32 slot;
    // The page and the slot within it at which each run of that part starts.
    u32 page[S::RUNS], slot_in_page[S::RUNS];

    // Looks up the pages of the next tile. It is called one tile ahead of the copies, so that no
    // copy waits for its page number.
    INLINE void look_up_pages() {
        UNROLL for (int run = 0; run < S::RUNS; run++) {
            // A run past the end takes the page of the last run, so the page table is never overrun.
            const u32 first = min(slot + run * S::RUN, (end - 1) / S::RUN * S::RUN);
            // This is `first / page_size`, as a product with the reciprocal.
            const u32 index = __umul64hi(first, p.page_reciprocal);
            page[run] = __ldg(pages + index);
            slot_in_page[run] = first - index * p.page_size;
        }
    }

    // Starts copying the next tile into `stage`. Past the last tile it writes only zeros. It has no
    // branch, so that the compiler can interleave the copies with the matrix products before them.
    INLINE void copy_tile(u32 stage) {
        constexpr int CHUNKS = S::ROW_BYTES / CHUNK;
        const u32 lane = threadIdx.x % WARP;
        // This is the index in the tile of the first key that this warp copies.
        const u32 warp_key = threadIdx.x / WARP * S::COPIED_KEYS;
        const u32 keys_per_page = p.kv_heads * p.page_size;
        const u32 tile = smem_address(S::RING_AT + stage * S::STAGE_BYTES);
        // Each whole row before the lane's chunk adds one chunk of padding.
        const u32 padded_start = tile + warp_key * S::PITCH + (lane + lane / CHUNKS) * CHUNK;
        // This is how far the lane's first key lies past `begin`.
        const u32 keys_past_begin = slot + lane / CHUNKS - begin;
        UNROLL for (int run = 0; run < S::RUNS; run++) {
            const u32 in_page = (kv_head * p.page_size + slot_in_page[run]) * S::ROW_BYTES + lane * CHUNK;
            const char *keys = cache + u64(page[run]) * p.page_bytes + in_page;
            // A page holds the keys of all heads, and then their values in the same order.
            const char *values = keys + u64(keys_per_page) * S::ROW_BYTES;
            UNROLL for (int chunk = 0; chunk < S::RUN * CHUNKS; chunk += WARP) {
                // `key` counts from the lane's first key. It is a compile-time constant, unless a
                // row straddles two of the warp's copies of 32 chunks.
                const u32 key = run * S::RUN + (WARP % CHUNKS ? (chunk + lane) / CHUNKS - lane / CHUNKS : chunk / CHUNKS);
                const u32 to = S::PADDED ? padded_start + (run * S::RUN * CHUNKS + chunk + key) * CHUNK
                                         : tile + advance_offset<S>(swizzled_offset<S>(warp_key + lane / CHUNKS, lane % CHUNKS),
                                                                    swizzled_offset<S>(key, 0));
                // A slot before `begin` wraps around, so one comparison tests both ends.
                const bool outside = keys_past_begin + key >= end - begin;
                cp_async(to, keys + chunk * CHUNK, outside);
                cp_async(to + S::TILE_KEYS * S::PITCH, values + chunk * CHUNK, outside);
            }
        }
        slot += S::TILE_KEYS;
        look_up_pages();
        cp_async_commit_group();
    }
};

// Each of the loads below gives 16 × 16 elements, from column `16 * column_tile` on.
//
// FP8 is loaded as if two bytes were one 16-bit element, and is widened in registers. A lane then
// holds four adjacent columns of a key, so the queries' columns are loaded in that same order. It
// holds two adjacent columns of a value, which go to different operands.

// Loads the 16 queries from `row` on, as a left operand.
template <typename S> INLINE void load_queries(u32 (&left)[4], u32 row, int column_tile) {
    const u32 lane = threadIdx.x % WARP;
    if constexpr (S::FP8) {
        const char *columns = shared + (row + lane / 4) * S::QUERY_PITCH + 2 * CHUNK * column_tile + lane % 4 * 8;
        const uint2 upper = *(const uint2 *)columns;
        const uint2 lower = *(const uint2 *)(columns + 8 * S::QUERY_PITCH);
        left[0] = upper.x, left[1] = lower.x, left[2] = upper.y, left[3] = lower.y;
    } else {
        const u32 own = swizzled_offset<S>(lane % 16, lane / 16);
        ldmatrix(left, smem_address(row * S::PITCH + advance_offset<S>(own, 2 * CHUNK * column_tile)));
    }
}

// Loads the 16 keys from `16 * key_tile` on, as two right operands of 8 keys each.
template <typename S> INLINE void load_keys(u32 (&right)[4], u32 keys, int key_tile, int column_tile) {
    const u32 lane = threadIdx.x % WARP;
    if constexpr (S::FP8) {
        u32 blocks[2];
        ldmatrix(blocks, keys + swizzled_offset<S>(16 * key_tile + lane % 16, column_tile));
        UNROLL for (int i = 0; i < 4; i++) {
            right[i] = widen_fp8<typename S::Core>(blocks[i / 2], i % 2 * 2, i % 2 * 2 + 1);
        }
    } else {
        const u32 own = swizzled_offset<S>(lane % 8 + lane / 16 * 8, lane / 8 % 2);
        ldmatrix(right, keys + 16 * key_tile * S::PITCH + advance_offset<S>(own, 2 * CHUNK * column_tile));
    }
}

// Loads the 16 values from `16 * key_tile` on, as two right operands of 8 columns each. With FP8,
// one operand has the even columns and the other the odd ones.
template <typename S> INLINE void load_values(u32 (&right)[4], u32 values, int key_tile, int column_tile) {
    const u32 lane = threadIdx.x % WARP;
    if constexpr (S::FP8) {
        u32 blocks[2];
        ldmatrix_trans(blocks, values + swizzled_offset<S>(16 * key_tile + lane % 16, column_tile));
        UNROLL for (int i = 0; i < 4; i++) {
            right[i] = widen_fp8<typename S::Core>(blocks[i % 2], i / 2, i / 2 + 2);
        }
    } else {
        const u32 own = swizzled_offset<S>(lane % 16, lane / 16);
        ldmatrix_trans(right, values + 16 * key_tile * S::PITCH + advance_offset<S>(own, 2 * CHUNK * column_tile));
    }
}
