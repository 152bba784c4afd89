// A team loads its row into registers, sums the squares, and scales what it holds. A thread writes
// only elements that it alone reads, so `out` may be `x`.

template <int N> INLINE float add_squares(float sum, Pack<N> x) {
    UNROLL for (int i = 0; i < N; i++) {
        sum = fused_multiply_add(x.values[i], x.values[i], sum);
    }
    return sum;
}

template <int N> INLINE Pack<N> scaled(Pack<N> x, float factor, Pack<N> weight) {
    UNROLL for (int i = 0; i < N; i++) {
        x.values[i] = x.values[i] * factor * weight.values[i];
    }
    return x;
}

template <typename T, typename W>
INLINE void rms_norm(Thread self, UNIFORM RmsNormParams &p, GLOBAL char *out, GLOBAL const char *x,
                     GLOBAL const char *weight, SHARED float *partials) {
    const int N = 16 / sizeof(typename T::Bits);
    const Team team = join_team(self, p.rows);
    if (team.row_index >= p.rows.count) {
        return;
    }
    const RowPair row = find_rows(p.rows, team.row_index);
    const Row weight_row = {p.weight_start, p.weight_stride, p.rows.len};
    const u32 first = team.member * N, step = team.size * N, beyond_held = first + HELD / N * step;

    // All loads are issued before the first is used, to keep them in flight together.
    Packed<T, N> held[HELD / N] = {};
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < p.rows.len) {
            held[i] = load_packed<T, N>(x, row.x, first + i * step, 0.0f);
        }
    }
    float sum = 0.0f;
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < p.rows.len) {
            sum = add_squares(sum, widened(held[i]));
        }
    }
    for (u64 at = beyond_held; at < p.rows.len; at += step) {
        sum += add_squares(0.0f, load_pack<T, N>(x, row.x, at, 0.0f));
    }
    const float factor = inverse_root(team_sum(self, team, sum, partials) / float(p.rows.len) + p.eps);

    UNROLL for (int i = 0; i < HELD / N; i++) {
        const u32 at = first + i * step;
        if (at < p.rows.len) {
            const Pack<N> weights = load_pack<W, N>(weight, weight_row, at, 0.0f);
            store_pack<T>(out, row.out, at, scaled(widened(held[i]), factor, weights));
        }
    }
    for (u64 at = beyond_held; at < p.rows.len; at += step) {
        const Pack<N> again = load_pack<T, N>(x, row.x, at, 0.0f);
        store_pack<T>(out, row.out, at, scaled(again, factor, load_pack<W, N>(weight, weight_row, at, 0.0f)));
    }
}
