// A team loads the visible part of its row into registers, finds the maximum, turns what it holds into
// exponentials, sums and scales them, and writes zeros to the hidden part, which it never reads. A
// thread writes only elements that it alone reads, so `out` may be `x`.

// A NaN is passed over here. It reaches the sum anyway, and from there the whole row.
template <int N> INLINE float running_max(float max, Pack<N> x) {
    UNROLL for (int i = 0; i < N; i++) {
        max = larger_number(max, x.values[i]);
    }
    return max;
}

// Subtracting before scaling keeps the precision of scores that are large but close together.
template <int N> INLINE Pack<N> exponentials(Pack<N> x, float shift) {
    UNROLL for (int i = 0; i < N; i++) {
        x.values[i] = hardware_exp2((x.values[i] - shift) * 1.44269504f);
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

// Hidden columns are selected away, because `factor` may be NaN.
template <int N> INLINE Pack<N> probabilities(Pack<N> x, float factor, u64 at, u64 visible) {
    const int shown = at >= visible ? 0 : visible - at >= N ? N : int(visible - at);
    UNROLL for (int i = 0; i < N; i++) {
        x.values[i] = i < shown ? x.values[i] * factor : 0.0f;
    }
    return x;
}

template <typename T>
INLINE void causal_softmax(Thread self, UNIFORM CausalSoftmaxParams &p, GLOBAL char *out, GLOBAL const char *x,
                           SHARED float *maxima, SHARED float *sums) {
    const int N = 16 / sizeof(typename T::Bits);
    const Team team = join_team(self, p.rows);
    if (team.row_index >= p.rows.count) {
        return;
    }
    RowSet row = find_rows(p.rows, team.row_index);
    u64 matrix = team.row_index;
    const u64 visible = p.rows.len - p.rows_per_matrix + 1 + take_digit(matrix, p.rows_per_matrix);
    row.x.len = visible;
    const u32 first = team.member * N, step = team.size * N, beyond_held = first + HELD / N * step;

    // All loads are issued before the first is used, to keep them in flight together.
    Packed<T, N> loaded[HELD / N] = {};
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < visible) {
            loaded[i] = load_packed<T, N>(x, row.x, first + i * step, -INFINITE);
        }
    }
    float max = -INFINITE;
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < visible) {
            max = running_max(max, widened(loaded[i]));
        }
    }
    for (u64 at = beyond_held; at < visible; at += step) {
        max = running_max(max, load_pack<T, N>(x, row.x, at, -INFINITE));
    }
    max = team_max(self, team, max, maxima);
    // Shifting a row of -inf by its maximum would make it NaN. Unshifted, it sums to zero.
    const float shift = max == -INFINITE ? 0.0f : max;

    Pack<N> held[HELD / N] = {};
    float sum = 0.0f;
    UNROLL for (int i = 0; i < HELD / N; i++) {
        if (first + i * step < visible) {
            held[i] = exponentials(widened(loaded[i]), shift);
            sum += pack_sum(held[i]);
        }
    }
    for (u64 at = beyond_held; at < visible; at += step) {
        sum += pack_sum(exponentials(load_pack<T, N>(x, row.x, at, -INFINITE), shift));
    }
    sum = team_sum(self, team, sum, sums);
    const float factor = sum == 0.0f ? 0.0f : 1.0f / sum;

    UNROLL for (int i = 0; i < HELD / N; i++) {
        const u32 at = first + i * step;
        if (at < p.rows.len) {
            store_pack<T>(out, row.out, at, probabilities(held[i], factor, at, visible));
        }
    }
    for (u64 at = beyond_held; at < p.rows.len; at += step) {
        const Pack<N> again = exponentials(load_pack<T, N>(x, row.x, at, -INFINITE), shift);
        store_pack<T>(out, row.out, at, probabilities(again, factor, at, visible));
    }
}
