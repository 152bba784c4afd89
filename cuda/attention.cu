#include "common.cuh"

#include "../kernels/attention.h"

// A block is far smaller than its bound, which only limits the registers. Heads of 256 need more than 128.
#define ATTENTION_KERNEL(name, bound)                                                             \
    KERNEL_WITHIN(bound, attention_##name, AttentionParams, char *out, const char *q,             \
                  const char *cache, const u32 *table, float *partials)

#define ATTENTION(T, WIDTH, ROWS)                                                                 \
    ATTENTION_KERNEL(T##_##WIDTH, WIDTH == 256 ? 384 : MAX_THREADS) {                             \
        __shared__ AttentionShared<WIDTH, ROWS> shared;                                           \
        attention<T, WIDTH, ROWS>(this_thread(), p, out, q, cache, table, partials, shared);      \
    }

#define EVERY_WIDTH(T)                                                                            \
    ATTENTION(T, 64, ROWS_PER_WARP) ATTENTION(T, 128, ROWS_PER_WARP)                              \
    ATTENTION(T, 256, ROWS_PER_WARP) ATTENTION(T, 512, WIDEST_ROWS_PER_WARP)

EVERY_WIDTH(F32) EVERY_WIDTH(F16) EVERY_WIDTH(BF16)

ATTENTION_KERNEL(merge, MAX_THREADS) { merge_splits(this_thread(), p, out, table, partials); }
