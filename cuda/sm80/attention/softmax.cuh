// A warp's work on one tile: scores, the mask, an online softmax in powers of two, and the weighted values.
//
// All of it stays in fragments, so a lane has a few rows and a few columns of each matrix:
//
//   a lane's row r      is the warp's row      8 r + lane / 4
//   a lane's column j   is the warp's column   8 (j / 2) + 2 (lane % 4) + j % 2

#define EACH_ROW(r) UNROLL for (int r = 0; r < 2 * S::ROW_TILES; r++)
#define EACH_KEY(j) UNROLL for (int j = 0; j < S::KEYS / 4; j++)

// The scores of the warp's rows, with a column for each key.
template <typename S> struct Scores {
    float fragments[S::ROW_TILES][S::KEYS / 8][4];

    INLINE float &at(int r, int j) { return fragments[r / 2][j / 2][r % 2 * 2 + j % 2]; }
};

// Each row's running sums of weighted values and of weights. A weight is `2^(score - max)`.
template <typename S> struct Sums {
    float values[S::ROW_TILES][S::HEAD_DIM / 8][4];
    float weights[S::ROW_TILES][4];
    float max[2 * S::ROW_TILES];

    INLINE float &value(int r, int j) { return values[r / 2][j / 2][r % 2 * 2 + j % 2]; }
    INLINE float &weight(int r) { return weights[r / 2][r % 2 * 2]; }
};

// Returns the unscaled dot products of the queries from `warp_row` on with the warp's keys, which
// start at the shared address `keys`.
template <typename S> INLINE Scores<S> compute_qk(u32 warp_row, u32 keys) {
    Scores<S> scores = {};
    UNROLL for (int column_tile = 0; column_tile < S::HEAD_DIM / 16; column_tile++) {
        u32 left[S::ROW_TILES][4], right[4];
        UNROLL for (int row_tile = 0; row_tile < S::ROW_TILES; row_tile++) {
            load_queries<S>(left[row_tile], warp_row + 16 * row_tile, column_tile);
        }
        UNROLL for (int key_tile = 0; key_tile < S::KEYS / 16; key_tile++) {
            load_keys<S>(right, keys, key_tile, column_tile);
            UNROLL for (int row_tile = 0; row_tile < S::ROW_TILES; row_tile++) {
                S::Core::mma(scores.fragments[row_tile][2 * key_tile], left[row_tile], right[0], right[1]);
                S::Core::mma(scores.fragments[row_tile][2 * key_tile + 1], left[row_tile], right[2], right[3]);
            }
        }
    }
    return scores;
}

// Near zero the closed form loses its precision to cancellation, so a Taylor series takes over.
// Computing both avoids a branch for each score. The constant 2.88539 is 2 log2(e).
INLINE float fast_tanh(float x) {
    const float square = x * x;
    const float series = fmaf(square, fmaf(square, -17.0f / 315.0f, 2.0f / 15.0f), -1.0f / 3.0f);
    const float near_zero = fmaf(x * square, series, x);
    const float closed_form = fmaf(fast_rcp(1.0f + fast_exp2(2.88539f * x)), -2.0f, 1.0f);
    return square < 0.04f ? near_zero : closed_form;
}

template <typename S> INLINE void apply_softcap(Scores<S> &scores, const TensorAttentionParams &p) {
    EACH_ROW(r) {
        EACH_KEY(j) { scores.at(r, j) = p.cap_factor * fast_tanh(scores.at(r, j) * p.query_factor); }
    }
}

// Sets the scores of keys that a row does not see to `-inf`. `rows` starts at the lane's row 0, and the
// warp's keys start at `first_slot`.
template <typename S>
INLINE void apply_mask(Scores<S> &scores, const StepToken *tokens, const WorkItem &item, const BlockRow *rows,
                        u32 first_slot, u32 end) {
    const u32 lane_slot = first_slot + threadIdx.x % 4 * 2;
    EACH_ROW(r) {
        const BlockRow row = rows[8 * r];
        EACH_KEY(j) {
            // A slot before the window wraps around, so one comparison tests both ends.
            if (lane_slot + j / 2 * 8 + j % 2 - row.window_start > row.slot - row.window_start) {
                scores.at(r, j) = -INF;
            }
        }
    }
    // The test above goes by slots. Only a draft's position differs from its slot, so only keys
    // that are drafts are looked up in the step table, and tested for their position and ancestry.
    if (item.first_draft >= end) {
        return;
    }
    EACH_KEY(j) {
        const u32 slot = lane_slot + j / 2 * 8 + j % 2;
        if (slot < item.first_draft || slot >= end) {
            continue;
        }
        const StepToken key = tokens[item.first_token + slot - item.first_slot];
        EACH_ROW(r) {
            const BlockRow row = rows[8 * r];
            const bool is_ancestor = key.subtree_start <= row.tree_number && row.tree_number < key.subtree_end;
            if (!is_ancestor || key.position < row.window_start) {
                scores.at(r, j) = -INF;
            }
        }
    }
}

// Raises each row's `max`, and rescales its sums to match. A row's `max` moves only when a score
// passes it by more than SLACK, so most tiles rescale nothing. Weights can then reach 2^SLACK,
// which f16 holds. When one row moves, the warp's other rows get a factor of exactly 1, so no row's
// bits depend on its neighbours.
template <typename S> INLINE void update_max(Sums<S> &sums, Scores<S> &scores, float scale) {
    constexpr float SLACK = 8.0f;
    float lane_max[2 * S::ROW_TILES];
    bool passed = false;
    EACH_ROW(r) {
        lane_max[r] = scores.at(r, 0);
        UNROLL for (int j = 1; j < S::KEYS / 4; j++) {
            lane_max[r] = fmaxf(lane_max[r], scores.at(r, j));
        }
        lane_max[r] *= scale;
        passed |= lane_max[r] > sums.max[r] + SLACK;
    }
    if (!__any_sync(FULL_MASK, passed)) {
        return;
    }
    EACH_ROW(r) {
        // Four adjacent lanes share a row.
        float row_max = fmaxf(lane_max[r], __shfl_xor_sync(FULL_MASK, lane_max[r], 1));
        row_max = fmaxf(row_max, __shfl_xor_sync(FULL_MASK, row_max, 2));
        const float max = row_max > sums.max[r] + SLACK ? row_max : sums.max[r];
        const float factor = fast_exp2(sums.max[r] - shift_for(max));
        sums.max[r] = max;
        sums.weight(r) *= factor;
        UNROLL for (int j = 0; j < S::HEAD_DIM / 4; j++) {
            sums.value(r, j) *= factor;
        }
    }
}

// Turns the scores into weights, rounds those to 16 bits, and adds their products with the values
// at the shared address `values`. Two fragments of scores have the same layout across the lanes as
// one left operand, so the weights never leave the registers.
template <typename S> INLINE void compute_pv(Sums<S> &sums, Scores<S> &scores, float scale, u32 values) {
    UNROLL for (int key_tile = 0; key_tile < S::KEYS / 16; key_tile++) {
        u32 weights[S::ROW_TILES][4], right[4];
        UNROLL for (int row_tile = 0; row_tile < S::ROW_TILES; row_tile++) {
            UNROLL for (int block = 0; block < 4; block++) {
                const int r = 2 * row_tile + block % 2;
                const int j = 4 * key_tile + block / 2 * 2;
                const float shift = -shift_for(sums.max[r]);
                const float low = fast_exp2(fmaf(scores.at(r, j), scale, shift));
                const float high = fast_exp2(fmaf(scores.at(r, j + 1), scale, shift));
                weights[row_tile][block] = S::Core::round_pair(low, high);
            }
            // A product with a matrix of ones sums the weights as they were rounded, and across the
            // lanes of a row.
            S::Core::mma(sums.weights[row_tile], weights[row_tile], S::Core::ONES, S::Core::ONES);
        }
        UNROLL for (int column_tile = 0; column_tile < S::HEAD_DIM / 16; column_tile++) {
            load_values<S>(right, values, key_tile, column_tile);
            UNROLL for (int row_tile = 0; row_tile < S::ROW_TILES; row_tile++) {
                S::Core::mma(sums.values[row_tile][2 * column_tile], weights[row_tile], right[0], right[1]);
                S::Core::mma(sums.values[row_tile][2 * column_tile + 1], weights[row_tile], right[2], right[3]);
            }
        }
    }
}
