// Dequantizes rows of a weight: those of an embedding's IDs, or a slab of whole tiles for a matrix product.
//
// A thread takes one octet of one tile, so neighbouring threads store neighbouring bytes. The stores bound
// these kernels, so they read the format at run time, and one kernel serves all.

INLINE void store_octet(UNIFORM DequantizeParams &p, GLOBAL char *out, u64 row, u32 index, Pack<OCTET> weights) {
    const DenseRow to = DenseRow{row * p.weight.blocks * BLOCK_INPUTS};
    WITH_FORMAT(p.format, T, store_pack<T>(out, to, index * OCTET, weights))
}

// Dequantizes octet `index` of those rows of a tile whose bits are set in `wanted`. They go to consecutive
// rows of the result, from `to_row` on.
INLINE void unpack_octet(UNIFORM DequantizeParams &p, GLOBAL char *out, u64 to_row, GLOBAL const char *tile, u32 index, u32 wanted) {
    UNIFORM TiledWeight &w = p.weight;
    const u32 block = index / OCTETS;
    const u32 octet = index % OCTETS;
    const uint4 low = load_line(w, tile, line_of(w.low_bits, octet), block);
    const uint4 high = w.high_bits == 0 ? low : load_line(w, tile, w.low_bits + line_of(w.high_bits, octet), block);
    const Scales scales = decoded<false>(w, load_scales(w, tile, block));
    UNROLL for (int row = 0; row < TILE_OUTPUTS; row++) {
        const Pack<OCTET> values = octet_values<false>(w, word_of_row(low, row), word_of_row(high, row), octet, w.low_bits, w.high_bits, w.has_levels != 0);
        const Pack<OCTET> weights = octet < 2 ? scaled(values, scales.scale[0][row], scales.min[0][row]) : scaled(values, scales.scale[1][row], scales.min[1][row]);
        if (wanted >> row & 1) {
            store_octet(p, out, to_row++, index, weights);
        }
    }
}

INLINE void unpack_slab(Thread self, UNIFORM DequantizeParams &p, GLOBAL char *out, GLOBAL const char *weight) {
    u64 tile = u64(self.block) * self.count + self.index;
    const u32 index = u32(divmod(tile, p.weight.blocks * OCTETS));
    const u64 first_row = tile * TILE_OUTPUTS;
    if (first_row < p.rows) {
        const u32 wanted = (1u << umin(u32(p.rows - first_row), TILE_OUTPUTS)) - 1;
        unpack_octet(p, out, first_row, tile_at(p.weight, weight, u32(p.start + tile)), index, wanted);
    }
}

// An ID past the last row reads nothing, and gives a row of NaN.
INLINE void unpack_embedding(Thread self, UNIFORM DequantizeParams &p, GLOBAL char *out, GLOBAL const char *weight, GLOBAL const u32 *ids) {
    u64 row = u64(self.block) * self.count + self.index;
    const u32 index = u32(divmod(row, p.weight.blocks * OCTETS));
    if (row >= p.rows) {
        return;
    }
    const u32 id = ids[p.start + row];
    if (id < p.weight.outputs) {
        unpack_octet(p, out, row, tile_at(p.weight, weight, id / TILE_OUTPUTS), index, 1u << id % TILE_OUTPUTS);
        return;
    }
    Pack<OCTET> nans;
    UNROLL for (int i = 0; i < OCTET; i++) {
        nans.values[i] = QUIET_NAN;
    }
    store_octet(p, out, row, index, nans);
}
