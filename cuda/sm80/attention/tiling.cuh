// How a block divides its work, and how it lays out its shared memory.
//
// A warp takes ROW_TILES × 16 of the block's rows, and KEYS keys of each tile. The warps form a grid of
// ROW_WARPS × KEY_WARPS: for decode they divide the keys, and for prefill the rows.
//
// While the block walks the keys, shared memory holds the queries and a ring of STAGES tiles:
//
//   [ queries: ROWS | stage 0: TILE_KEYS keys, TILE_KEYS values | stage 1: ... | ... | BlockRow × ROWS ]
//
// Afterwards the warps' partial results take the place of both:
//
//   [ key warp 0: ROWS partials | key warp 1: ... | ...                    | BlockRow × ROWS ]

// The facts that a block keeps in shared memory about each of its rows.
struct alignas(16) BlockRow {
    // The slot of the row's token in its sequence.
    u32 slot;
    // The first position that the row's window lets it see.
    u32 window_start;
    // The token's number in a depth-first walk of its draft tree.
    u32 tree_number;
    // The row's index in the output: `token * heads + head`.
    u32 output_row;
};

// Rows are copied and swizzled in chunks of this many bytes. A chunk is also one row of the 8 × 8
// blocks that `ldmatrix` loads.
constexpr int CHUNK = 16;

// The compile-time shape of a kernel, which the other files take as `S`. `T` is the type of the
// queries, and also that of the cache unless it holds FP8.
template <typename T, bool FP8_, int HEAD_DIM_, int ROW_WARPS_, int KEY_WARPS_, int ROW_TILES_, int KEYS_, int STAGES_>
struct Tiling {
    typedef TensorCore<T> Core;
    static constexpr bool FP8 = FP8_;
    static constexpr int HEAD_DIM = HEAD_DIM_;
    static constexpr int ROW_WARPS = ROW_WARPS_;
    static constexpr int KEY_WARPS = KEY_WARPS_;
    static constexpr int ROW_TILES = ROW_TILES_;
    static constexpr int KEYS = KEYS_;
    static constexpr int STAGES = STAGES_;

    static constexpr int WARPS = ROW_WARPS * KEY_WARPS;
    static constexpr int THREADS = WARP * WARPS;
    static constexpr int ROWS = 16 * ROW_TILES * ROW_WARPS;
    static constexpr int TILE_KEYS = KEYS * KEY_WARPS;
    // The bytes of one key or value.
    static constexpr int ROW_BYTES = FP8 ? HEAD_DIM : 2 * HEAD_DIM;

    // Each warp copies an equal part of a tile, in runs of keys that are short enough to lie in one
    // page.
    static constexpr int COPIED_KEYS = TILE_KEYS / WARPS;
    static constexpr int RUN = COPIED_KEYS < PAGE_MULTIPLE ? COPIED_KEYS : PAGE_MULTIPLE;
    static constexpr int RUNS = COPIED_KEYS / RUN;

    // The eight rows of an 8 × 8 block must fall in different banks. Rows that are whole 128-byte
    // lines are swizzled to achieve that. Other rows, and all FP8 rows, are padded instead, which
    // works for any width but costs 7% of the bandwidth.
    static constexpr bool PADDED = FP8 || ROW_BYTES % 128 != 0;
    static constexpr int PITCH = ROW_BYTES + (PADDED ? CHUNK : 0);
    static constexpr int QUERY_PITCH = 2 * HEAD_DIM + (PADDED ? CHUNK : 0);
    // The floats of one partial result:
    //   [ weighted values: HEAD_DIM | sum of weights | max score | padding ]
    static constexpr int PARTIAL_PITCH = HEAD_DIM + PARTIAL_TAIL;

    // The byte offsets and sizes of the parts of shared memory, as drawn at the top of this file.
    static constexpr int RING_AT = ROWS * QUERY_PITCH;
    static constexpr int STAGE_BYTES = 2 * TILE_KEYS * PITCH;
    static constexpr int RING_END = RING_AT + STAGES * STAGE_BYTES;
    static constexpr int PARTIALS_END = KEY_WARPS * ROWS * PARTIAL_PITCH * sizeof(float);
    static constexpr int BLOCK_ROWS_AT = RING_END > PARTIALS_END ? RING_END : PARTIALS_END;
    static constexpr int SHARED_BYTES = BLOCK_ROWS_AT + ROWS * sizeof(BlockRow);

    static_assert(RUN * ROW_BYTES % (WARP * CHUNK) == 0, "a run is whole copies of a warp");
    static_assert(PADDED || WARP * CHUNK % ROW_BYTES == 0, "no swizzled row straddles two copies of a warp");
    static_assert(ROWS <= THREADS, "one thread describes each row");
    static_assert(SPLIT_MULTIPLE % TILE_KEYS == 0, "no tile straddles two splits");
};

extern __shared__ __align__(128) char shared[];

INLINE u32 smem_address(u32 offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }

// The byte offset of a chunk within a tile. Swizzling permutes a row's chunks within each 128-byte
// line, by an XOR with the row's low three bits.
template <typename S> INLINE u32 swizzled_offset(u32 row, u32 chunk, u32 pitch = S::PITCH) {
    return row * pitch + (S::PADDED ? chunk : chunk ^ (row & 7)) * CHUNK;
}

// Moves a lane's own chunk offset by a constant offset. In a swizzled tile, the constant's part
// within a line is XORed in, and its whole lines are added. Keeping the two apart lets the compiler
// hold a few addresses in registers, and use each with many immediate offsets.
template <typename S> INLINE u32 advance_offset(u32 own, u32 constant) {
    return S::PADDED ? own + constant : (own ^ (constant & 127)) + (constant & ~127);
}
