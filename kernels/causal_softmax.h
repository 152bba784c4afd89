// Softmax under a causal mask. The last row of a matrix sees every column, and each row before it
// sees one column fewer.
//
// A team (see rows.h) loads the visible part of its row into registers, finds the maximum, turns
// the elements into exponentials, and sums and scales them. It writes zeros to the hidden part,
// which it never reads. A thread writes only elements that it alone reads, so `out` may be `x`.

// This maximum ignores a NaN. The NaN still reaches the sum, and from there the whole row.
template <int N> INLINE float running_max(float max, Pack<N> x) {
    UNROLL for (int i = 0; i < N; i++) {
        max = fmax(max, x.values[i]);
    }
    return max;
}

// Computes `exp(x - shift)`. Subtracting before the product with log2(e) keeps the precision of
// scores that are large but close together.
template <int N> INLINE Pack<N> exponentials(Pack<N> x, float shift) {
    UNROLL for (int i = 0; i < N; i++) {
        x.values[i] = fast_exp2((x.values[i] - shift) * LOG2_E);
    }
    return x;
}

template <int N> INLINE float pack_sum(Pack<N> x) {
    float sum = x.values[0];
    UNROLL for (int i = 1; i < N; i++) {
        sum += x.values[i];
    }
    return sum;
}

// How many elements of the pack from `at` on are visible.
template <int N> INLINE int shown_from(u64 at, u64 visible) { return at >= visible ? 0 : visible - at >= N ? N : int(visible - at); }

// Scales the first `shown` elements, and zeroes the others. The zeros come from a select and not
// from a product, because `factor` may be NaN.
template <int N> INLINE Pack<N> probabilities(Pack<N> x, float factor, int shown) {
    UNROLL for (int i = 0; i < N; i++) {
        x.values[i] = i < shown ? x.values[i] * factor : 0.0f;
    }
    return x;
}

// The strided kernel. Elements from `beyond_held` on do not fit in registers, so each pass loads
// them again.
template <typename T>
INLINE void causal_softmax(Thread self, UNIFORM CausalSoftmaxParams &p, GLOBAL char *out, GLOBAL const char *x,
                           SHARED float *maxima, SHARED float *sums) {
    const int N = 16 / sizeof(typename T::Bits);
    const Team team = join_team(self, u32(p.rows.team_size));
    if (team.row_index >= p.rows.count) {
        return;
    }
    RowSet row = find_rows(p.rows, team.row_index);
    u64 matrix = team.row_index;
    const u64 visible = p.rows.len - p.rows_per_matrix + 1 + divmod(matrix, p.rows_per_matrix);
    row.x.len = visible;
    const u32 first = team.member * N;
    const u32 step = team.size * N;
    const u32 beyond_held = first + HELD / N * step;

    // All loads are issued before the first is used, to keep them in flight together.
    Packed<T, N> loaded[HELD / N] = {};
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < visible) {
            loaded[i] = load_packed<T, N>(x, row.x, first + i * step, -INF);
        }
    }
    float max = -INF;
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < visible) {
            max = running_max(max, widened(loaded[i]));
        }
    }
    for (u64 at = beyond_held; at < visible; at += step) {
        max = running_max(max, load_pack<T, N>(x, row.x, at, -INF));
    }
    max = team_reduce_max(self, team, max, maxima);
    const float shift = shift_for(max);

    Pack<N> held[HELD / N] = {};
    float sum = 0.0f;
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < visible) {
            held[i] = exponentials(widened(loaded[i]), shift);
            sum += pack_sum(held[i]);
        }
    }
    for (u64 at = beyond_held; at < visible; at += step) {
        sum += pack_sum(exponentials(load_pack<T, N>(x, row.x, at, -INF), shift));
    }
    sum = team_reduce_sum(self, team, sum, sums);
    const float factor = sum == 0.0f ? 0.0f : 1.0f / sum;

    UNROLL for (int i = 0; i < HELD / N; i++) {
        const u32 at = first + i * step;
        if (at < p.rows.len) {
            store_pack<T>(out, row.out, at, probabilities(held[i], factor, shown_from<N>(at, visible)));
        }
    }
    for (u64 at = beyond_held; at < p.rows.len; at += step) {
        const Pack<N> again = exponentials(load_pack<T, N>(x, row.x, at, -INF), shift);
        store_pack<T>(out, row.out, at, probabilities(again, factor, shown_from<N>(at, visible)));
    }
}

// The dense kernel, in which the whole row fits in the team's registers.
template <typename T>
INLINE void dense_causal_softmax(Thread self, UNIFORM DenseCausalSoftmaxParams &p, GLOBAL char *out, GLOBAL const char *x,
                                 SHARED float *maxima, SHARED float *sums) {
    const int N = 16 / sizeof(typename T::Bits);
    const int PACKS = HELD / N;
    const Team team = join_team(self, p.rows.team_size);
    const u32 index = u32(team.row_index);
    const u32 first = team.member * N;
    const u32 step = team.size * N;
    if (index >= p.rows.count) {
        return;
    }
    const DenseRow row = dense_row(p.rows.x, index);
    const int visible = int(p.rows.len - p.rows_per_matrix + 1 + index % p.rows_per_matrix);

    // The elements of pack `i` before `shown[i]` are visible. The diagonal cuts at most one of a
    // thread's packs. That pack has `cut` visible elements, which are loaded one by one.
    int shown[PACKS];
    int cut = 0;
    Packed<T, N> loaded[PACKS] = {};
    UNROLL for (int i = 0; i < PACKS; i++) {
        shown[i] = visible - int(first + i * step);
        if (shown[i] >= N) {
            loaded[i] = load_packed<T, N>(x, row, first + i * step, 0.0f);
        } else if (shown[i] > 0) {
            cut = shown[i];
        }
    }
    Packed<T, N> diagonal = {};
    if (cut > 0) {
        const Row start = {row.start + u32(visible - cut), 1, u32(cut)};
        UNROLL for (int j = 0; j < N; j++) {
            set_bits(diagonal, j, j < cut ? load_bits<T>(x, start, j) : T::round(-INF));
        }
    }

    Pack<N> held[PACKS] = {};
    float max = -INF;
    UNROLL for (int i = 0; i < PACKS; i++) {
        if (shown[i] > 0) {
            if (shown[i] < N) {
                loaded[i] = diagonal;
            }
            held[i] = widened(loaded[i]);
            max = running_max(max, held[i]);
        }
    }
    const float shift = shift_for(team_reduce_max(self, team, max, maxima));
    float sum = 0.0f;
    UNROLL for (int i = 0; i < PACKS; i++) {
        if (shown[i] > 0) {
            held[i] = exponentials(held[i], shift);
            sum += pack_sum(held[i]);
        }
    }
    sum = team_reduce_sum(self, team, sum, sums);
    const float factor = sum == 0.0f ? 0.0f : 1.0f / sum;

    UNROLL for (int i = 0; i < PACKS; i++) {
        Packed<T, N> result = {};
        if (shown[i] > 0) {
            result = rounded(T(), probabilities(held[i], factor, shown[i]));
        }
        if (first + i * step < p.rows.len) {
            store_packed(out, dense_row(p.rows.out, index), first + i * step, result);
        }
    }
}
