// A thread turns a pack of pairs of one head's row, or copies a pack of the elements that do not turn.

INLINE Row part_of(Row row, u64 start, u64 len) { return Row{row.start + start * row.stride, row.stride, len}; }

// `elements` holds the pairs side by side, or their first members and then their second.
template <bool INTERLEAVED> INLINE void turn(LOCAL Pack<PACK> (&elements)[2], Pack<PACK> cosines, Pack<PACK> sines) {
    UNROLL for (int i = 0; i < PACK; i++) {
        const int first = INTERLEAVED ? 2 * i : i, second = INTERLEAVED ? 2 * i + 1 : i + PACK;
        const float a = elements[first / PACK].values[first % PACK], b = elements[second / PACK].values[second % PACK];
        elements[first / PACK].values[first % PACK] = fused_multiply_add(a, cosines.values[i], -(b * sines.values[i]));
        elements[second / PACK].values[second % PACK] = fused_multiply_add(b, cosines.values[i], a * sines.values[i]);
    }
}

template <typename T>
INLINE void rope(Thread self, UNIFORM RopeParams &p, GLOBAL char *out, GLOBAL const char *x, GLOBAL const char *cos_table,
                 GLOBAL const char *sin_table, GLOBAL const u32 *table) {
    u64 index = u64(self.block) * self.count + self.index;
    const u64 at = take_digit(index, p.pieces) * PACK;
    if (index >= p.rows.count) {
        return;
    }
    const RowSet row = find_rows(p.rows, index);
    if (at >= p.pairs) {
        const u64 rest = p.rows.len - 2 * p.pairs, within = at - (p.pairs + PACK - 1) / PACK * PACK;
        const Pack<PACK> unchanged = load_pack<T, PACK>(x, part_of(row.x, 2 * p.pairs, rest), within, 0.0f);
        store_pack<T>(out, part_of(row.out, 2 * p.pairs, rest), within, unchanged);
        return;
    }

    take_digit(index, p.heads);
    const u64 angles = table[p.positions_at + index] * p.pairs;
    const Pack<PACK> cosines = load_pack<F32, PACK>(cos_table, Row{p.cos_start + angles, 1, p.pairs}, at, 0.0f);
    const Pack<PACK> sines = load_pack<F32, PACK>(sin_table, Row{p.sin_start + angles, 1, p.pairs}, at, 0.0f);
    // The two packs adjoin, or lie at one place in each half.
    const bool interleaved = p.interleaved != 0;
    const u64 len = interleaved ? 2 * p.pairs : p.pairs, to_half = interleaved ? 0 : p.pairs;
    const u64 first = interleaved ? 2 * at : at, to_pack = interleaved ? PACK : 0;
    Pack<PACK> elements[2];
    UNROLL for (int i = 0; i < 2; i++) {
        elements[i] = load_pack<T, PACK>(x, part_of(row.x, i * to_half, len), first + i * to_pack, 0.0f);
    }
    if (interleaved) {
        turn<true>(elements, cosines, sines);
    } else {
        turn<false>(elements, cosines, sines);
    }
    UNROLL for (int i = 0; i < 2; i++) {
        store_pack<T>(out, part_of(row.out, i * to_half, len), first + i * to_pack, elements[i]);
    }
}
