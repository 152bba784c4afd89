// A thread per pack, so that even one row spreads over many blocks.

template <typename T>
INLINE void gated(Thread self, UNIFORM GatedParams &p, GLOBAL char *out, GLOBAL const char *gate, GLOBAL const char *up) {
    u64 index = u64(self.block) * self.count + self.index;
    const u64 at = take_digit(index, (p.rows.len + PACK - 1) / PACK) * PACK;
    if (index >= p.rows.count) {
        return;
    }
    const RowSet row = find_rows(p.rows, index);
    const Pack<PACK> gates = load_pack<T, PACK>(gate, row.x, at, 0.0f);
    Pack<PACK> results = load_pack<T, PACK>(up, row.other, at, 0.0f);
    UNROLL for (int i = 0; i < PACK; i++) {
        const float x = gates.values[i];
        // Zero times an infinite square would be NaN.
        const float slope = p.cubic == 0.0f ? p.linear : fused_multiply_add(x * x, p.cubic, p.linear);
        results.values[i] *= x / (1.0f + hardware_exp2(x * slope));
    }
    store_pack<T>(out, row.out, at, results);
}
