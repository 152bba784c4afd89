// Rotary position embedding. Each thread takes one piece of a head's row, which is either PACK
// pairs that it rotates, or PACK of the remaining elements, which it copies. A row has one of two
// layouts, where pair `i` is `(ai, bi)`:
//
//   interleaved   [ a0 b0 a1 b1 ...       | not rotated ]
//   in halves     [ a0 a1 ... | b0 b1 ... | not rotated ]

// Rotates PACK pairs in place. If INTERLEAVED, `elements` holds the pairs side by side. Otherwise
// its first pack holds their first members, and its second pack their second members.
template <bool INTERLEAVED> INLINE void rotate_pairs(LOCAL Pack<PACK> (&elements)[2], Pack<PACK> cosines, Pack<PACK> sines) {
    UNROLL for (int i = 0; i < PACK; i++) {
        const int first = INTERLEAVED ? 2 * i : i;
        const int second = INTERLEAVED ? 2 * i + 1 : i + PACK;
        const float a = elements[first / PACK].values[first % PACK];
        const float b = elements[second / PACK].values[second % PACK];
        elements[first / PACK].values[first % PACK] = fma(a, cosines.values[i], -(b * sines.values[i]));
        elements[second / PACK].values[second % PACK] = fma(b, cosines.values[i], a * sines.values[i]);
    }
}

// Rounds a rotated pack to its own type `From`, and then to the cache's type `To`. The first
// rounding gives the result the bits that a separate rotation and scatter would.
template <typename From, typename To> INLINE Packed<To, PACK> rounded_twice(From, To, Pack<PACK> pack, float scale) {
    return for_cache(To(), widened(rounded(From(), pack)), scale);
}

template <typename T> INLINE Packed<T, PACK> rounded_twice(T, T, Pack<PACK> pack, float) { return rounded(T(), pack); }

// The RoPE tables, and a token's position, which selects their row.
struct Angles {
    GLOBAL const char *cos_table;
    GLOBAL const char *sin_table;
    u32 position;
};

// Rotates or copies one piece of `x_row` into `out_row`. `R` is `Row` or `DenseRow`. `scale` is
// used only when the output is an FP8 cache.
template <typename From, typename To, typename R>
INLINE void rotate_piece(UNIFORM Rotation &rotation, Angles angles, u64 piece, GLOBAL char *out, R out_row,
                         GLOBAL const char *x, R x_row, float scale = 1.0f) {
    const u64 pairs = rotation.pairs;
    const u64 at = piece * PACK;
    if (at >= pairs) {
        const u64 rest = rotation.head_dim - 2 * pairs;
        const u64 within = at - (pairs + PACK - 1) / PACK * PACK;
        const Pack<PACK> unchanged = load_pack<From, PACK>(x, slice_of(x_row, 2 * pairs, rest), within, 0.0f);
        store_packed(out, slice_of(out_row, 2 * pairs, rest), within, rounded_twice(From(), To(), unchanged, scale));
        return;
    }

    const u64 table_row = angles.position * pairs;
    const Pack<PACK> cosines = load_pack<F32, PACK>(angles.cos_table, R::of(rotation.cos_start + table_row, 1, pairs), at, 0.0f);
    const Pack<PACK> sines = load_pack<F32, PACK>(angles.sin_table, R::of(rotation.sin_start + table_row, 1, pairs), at, 0.0f);
    // The piece's two packs are adjacent if pairs are interleaved, and otherwise lie at the same
    // offset in each half.
    const bool interleaved = rotation.interleaved != 0;
    const u64 len = interleaved ? 2 * pairs : pairs;
    const u64 to_half = interleaved ? 0 : pairs;
    const u64 first = interleaved ? 2 * at : at;
    const u64 to_pack = interleaved ? PACK : 0;
    Pack<PACK> elements[2];
    UNROLL for (int i = 0; i < 2; i++) {
        elements[i] = load_pack<From, PACK>(x, slice_of(x_row, i * to_half, len), first + i * to_pack, 0.0f);
    }
    if (interleaved) {
        rotate_pairs<true>(elements, cosines, sines);
    } else {
        rotate_pairs<false>(elements, cosines, sines);
    }
    UNROLL for (int i = 0; i < 2; i++) {
        store_packed(out, slice_of(out_row, i * to_half, len), first + i * to_pack, rounded_twice(From(), To(), elements[i], scale));
    }
}

template <typename T>
INLINE void rope(Thread self, UNIFORM RopeParams &p, GLOBAL char *out, GLOBAL const char *x, GLOBAL const char *cos_table,
                 GLOBAL const char *sin_table, GLOBAL const u32 *table) {
    u64 index = u64(self.block) * self.count + self.index;
    const u64 piece = divmod(index, p.rotation.pieces);
    if (index >= p.rows.count) {
        return;
    }
    const RowSet row = find_rows(p.rows, index);
    // Dropping the head from the row's index leaves the token's index.
    divmod(index, p.heads);
    const Angles angles = {cos_table, sin_table, table[p.rotation.positions_at + index]};
    rotate_piece<T, T>(p.rotation, angles, piece, out, row.out, x, row.x);
}
