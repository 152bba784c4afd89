// A partial result is a row's sums over some of its keys: those of one warp, in shared memory, or those of
// one split, in global memory. Both have the layout that `Tiling::PARTIAL_PITCH` draws.

// Writes a warp's fragments out as partial results. `partials` starts at the lane's row 0.
template <typename S> INLINE void write_warp_partials(float *partials, Sums<S> &sums) {
    const u32 lane_in_row = threadIdx.x % 4;
    EACH_ROW(r) {
        float *partial = partials + 8 * r * S::PARTIAL_PITCH;
        UNROLL for (int block = 0; block < S::HEAD_DIM / 8; block++) {
            // With FP8, two blocks hold the even and the odd ones of 16 columns.
            const int first = S::FP8 ? block / 2 * 4 + block % 2 : 2 * block;
            const int second = first + (S::FP8 ? 2 : 1);
            const u32 column = S::FP8 ? block / 2 * 16 + 4 * lane_in_row + block % 2 * 2 : 8 * block + 2 * lane_in_row;
            *(float2 *)(partial + column) = make_float2(sums.value(r, first), sums.value(r, second));
        }
        if (lane_in_row == 0) {
            *(float2 *)(partial + S::HEAD_DIM) = make_float2(sums.weight(r), sums.max[r]);
        }
    }
}

// A strip is the columns of a partial result that one thread handles. They make 16 bytes of output.
constexpr int STRIP = 8;

struct Strip {
    float values[STRIP];
    float weight;
    float max;
};

template <typename S> INLINE Strip read_strip(const float *partial, u32 column) {
    const float4 a = *(const float4 *)(partial + column);
    const float4 b = *(const float4 *)(partial + column + 4);
    const float2 tail = *(const float2 *)(partial + S::HEAD_DIM);
    return Strip{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, tail.x, tail.y};
}

template <typename S> INLINE void write_strip(float *partial, u32 column, const Strip &strip) {
    *(float4 *)(partial + column) = make_float4(strip.values[0], strip.values[1], strip.values[2], strip.values[3]);
    *(float4 *)(partial + column + 4) = make_float4(strip.values[4], strip.values[5], strip.values[6], strip.values[7]);
    if (column == 0) {
        *(float2 *)(partial + S::HEAD_DIM) = make_float2(strip.weight, strip.max);
    }
}

// Merges one strip of `count` partial results, from first to last. It loads BATCH of them at a
// time, so that it waits for memory once per batch.
template <typename S, int BATCH> INLINE Strip merge_strips(const float *partial, u64 stride, u32 count, u32 column) {
    Strip total = {{}, 0.0f, -INF};
    NO_UNROLL for (u32 first = 0; first < count; first += BATCH) {
        Strip strips[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            strips[i] = read_strip<S>(partial + min(first + i, count - 1) * stride, column);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            // Past the end, the last strip repeats and weighs nothing.
            const float strip_max = first + i < count ? strips[i].max : -INF;
            const float max = fmaxf(total.max, strip_max);
            const float total_factor = fast_exp2(total.max - shift_for(max));
            const float strip_factor = fast_exp2(strip_max - shift_for(max));
            total.max = max;
            total.weight = fmaf(strips[i].weight, strip_factor, total.weight * total_factor);
            UNROLL for (int j = 0; j < STRIP; j++) {
                total.values[j] = fmaf(strips[i].values[j], strip_factor, total.values[j] * total_factor);
            }
        }
    }
    return total;
}

// Divides a strip by its row's total weight, rounds it, and stores it in the output. A row that saw
// only scores of `-inf` gives zeros.
template <typename S>
INLINE void write_output(const TensorAttentionParams &p, char *out, const char *sinks, u32 output_row, u32 column, const Strip &strip) {
    const float total = with_sink(p.finish, sinks, output_row % (p.kv_heads * p.group), strip.weight, strip.max);
    const float factor = strip.weight == 0.0f ? 0.0f : p.finish.value_scale * fast_rcp(total);
    u32 pairs[STRIP / 2];
    UNROLL for (int i = 0; i < STRIP / 2; i++) {
        pairs[i] = S::Core::round_pair(strip.values[2 * i] * factor, strip.values[2 * i + 1] * factor);
    }
    *(uint4 *)(out + (u64(output_row) * S::HEAD_DIM + column) * 2) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

// Whether this block is the last of `count` to get here. If so, it sees the others' writes to global memory,
// and the counter has wrapped to zero for the next launch.
INLINE bool arrives_last(u32 *counter, u32 count) {
    bool is_last = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(counter, count - 1) == count - 1;
        if (is_last) {
            __threadfence();
        }
    }
    return __syncthreads_or(is_last);
}
