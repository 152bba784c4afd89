// RMS normalization. A team (see rows.h) loads its row into registers, sums the squares, and scales
// the elements that it holds. A thread writes only elements that it alone reads, so `out` may be
// `x`.
//
// `T` is the type of the rows, and `W` that of the weight. With `ADDS`, the row to normalize is the
// rounded sum of `x` and `residual`. That sum is stored too, `to_sum` elements after the output
// row.

template <int N> INLINE float add_squares(float sum, Pack<N> x) {
    UNROLL for (int i = 0; i < N; i++) {
        sum = fma(x.values[i], x.values[i], sum);
    }
    return sum;
}

template <int N> INLINE Pack<N> scaled(Pack<N> x, float factor, Pack<N> weight) {
    UNROLL for (int i = 0; i < N; i++) {
        x.values[i] = x.values[i] * factor * weight.values[i];
    }
    return x;
}

template <typename T, int N> INLINE Packed<T, N> rounded_sum(Packed<T, N> a, Packed<T, N> b) {
    const Pack<N> addend = widened(b);
    Pack<N> sum = widened(a);
    UNROLL for (int i = 0; i < N; i++) {
        sum.values[i] += addend.values[i];
    }
    return rounded(T(), sum);
}

template <typename T, int N, bool ADDS>
INLINE Packed<T, N> load_input(GLOBAL const char *x, GLOBAL const char *residual, RowSet row, u64 at) {
    const Packed<T, N> loaded = load_packed<T, N>(x, row.x, at, 0.0f);
    return ADDS ? rounded_sum(loaded, load_packed<T, N>(residual, row.other, at, 0.0f)) : loaded;
}

template <typename T, typename W, int N, bool ADDS>
INLINE void store_results(UNIFORM RmsNormParams &p, GLOBAL char *out, GLOBAL const char *weight, Row row, u64 at,
                          Pack<N> x, float factor) {
    const Row weight_row = {p.weight_start, p.weight_stride, p.rows.len};
    store_pack<T>(out, row, at, scaled(x, factor, load_pack<W, N>(weight, weight_row, at, 0.0f)));
    if (ADDS) {
        store_pack<T>(out, Row{row.start + p.to_sum, row.stride, row.len}, at, x);
    }
}

// The strided kernel. Elements from `beyond_held` on do not fit in registers, and are loaded twice.
template <typename T, typename W, bool ADDS>
INLINE void rms_norm(Thread self, UNIFORM RmsNormParams &p, GLOBAL char *out, GLOBAL const char *x,
                     GLOBAL const char *residual, GLOBAL const char *weight, SHARED float *partials) {
    const int N = 16 / sizeof(typename T::Bits);
    const Team team = join_team(self, u32(p.rows.team_size));
    if (team.row_index >= p.rows.count) {
        return;
    }
    const RowSet row = find_rows(p.rows, team.row_index);
    const u32 first = team.member * N;
    const u32 step = team.size * N;
    const u32 beyond_held = first + HELD / N * step;

    // All loads are issued before the first is used, to keep them in flight together.
    Packed<T, N> held[HELD / N] = {};
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < p.rows.len) {
            held[i] = load_input<T, N, ADDS>(x, residual, row, first + i * step);
        }
    }
    float sum = 0.0f;
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < p.rows.len) {
            sum = add_squares(sum, widened(held[i]));
        }
    }
    for (u64 at = beyond_held; at < p.rows.len; at += step) {
        sum += add_squares(0.0f, widened(load_input<T, N, ADDS>(x, residual, row, at)));
    }
    const float factor = rsqrt(team_reduce_sum(self, team, sum, partials) / float(p.rows.len) + p.eps);

    UNROLL for (int i = 0; i < HELD / N; i++) {
        const u32 at = first + i * step;
        if (at < p.rows.len) {
            store_results<T, W, N, ADDS>(p, out, weight, row.out, at, widened(held[i]), factor);
        }
    }
    for (u64 at = beyond_held; at < p.rows.len; at += step) {
        const Pack<N> again = widened(load_input<T, N, ADDS>(x, residual, row, at));
        store_results<T, W, N, ADDS>(p, out, weight, row.out, at, again, factor);
    }
}

// The dense kernel, in which a thread holds at most ELEMENTS of its row. The weight is loaded
// together with the row, because loading it after the sum would cost a second round trip to memory.
template <typename T, typename W, bool ADDS, int ELEMENTS>
INLINE void dense_rms_norm(Thread self, UNIFORM DenseRmsNormParams &p, GLOBAL char *out, GLOBAL const char *x,
                           GLOBAL const char *residual, GLOBAL const char *weight, SHARED float *partials) {
    const int N = 16 / sizeof(typename T::Bits);
    const int PACKS = ELEMENTS / N;
    const Team team = join_team(self, p.rows.team_size);
    const u32 index = u32(team.row_index);
    const u32 first = team.member * N;
    const u32 step = team.size * N;
    if (index >= p.rows.count) {
        return;
    }

    Packed<T, N> held[PACKS] = {};
    Packed<T, N> addends[PACKS] = {};
    Packed<W, N> weights[PACKS] = {};
    UNROLL for (int i = 0; i < PACKS; i++) {
        const u32 at = first + i * step;
        if (at < p.rows.len) {
            held[i] = load_packed<T, N>(x, dense_row(p.rows.x, index), at, 0.0f);
            weights[i] = load_packed<W, N>(weight, DenseRow{p.weight_start}, at, 0.0f);
            if (ADDS) {
                addends[i] = load_packed<T, N>(residual, dense_row(p.rows.other, index), at, 0.0f);
            }
        }
    }
    // Packs past the row's end are zeros, which add nothing.
    const DenseRow out_row = dense_row(p.rows.out, index);
    float sum = 0.0f;
    UNROLL for (int i = 0; i < PACKS; i++) {
        if (ADDS) {
            held[i] = rounded_sum(held[i], addends[i]);
            if (first + i * step < p.rows.len) {
                store_packed(out, DenseRow{out_row.start + p.to_sum}, first + i * step, held[i]);
            }
        }
        sum = add_squares(sum, widened(held[i]));
    }
    const float factor = rsqrt(team_reduce_sum(self, team, sum, partials) / float(p.rows.len) + p.eps);

    UNROLL for (int i = 0; i < PACKS; i++) {
        const u32 at = first + i * step;
        if (at < p.rows.len) {
            store_pack<T>(out, out_row, at, scaled(widened(held[i]), factor, widened(weights[i])));
        }
    }
}
