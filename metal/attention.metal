#include "common.metal"

#include "../kernels/attention.h"

#define ATTENTION_KERNEL(name)                                                                    \
    KERNEL(attention_##name, AttentionParams, device char *out [[buffer(1)]],                     \
           device const char *q [[buffer(2)]], device const char *cache [[buffer(3)]],            \
           device const u32 *table [[buffer(4)]], device float *partials [[buffer(5)]])

#define ATTENTION(T, WIDTH, ROWS)                                                                 \
    ATTENTION_KERNEL(T##_##WIDTH) {                                                               \
        threadgroup AttentionShared<WIDTH, ROWS> shared;                                          \
        attention<T, WIDTH, ROWS>(THIS_THREAD, p, out, q, cache, table, partials, shared);        \
    }

#define EVERY_WIDTH(T)                                                                            \
    ATTENTION(T, 64, ROWS_PER_WARP) ATTENTION(T, 128, ROWS_PER_WARP)                              \
    ATTENTION(T, 256, ROWS_PER_WARP) ATTENTION(T, 512, WIDEST_ROWS_PER_WARP)

EVERY_WIDTH(F32) EVERY_WIDTH(F16) EVERY_WIDTH(BF16)

ATTENTION_KERNEL(merge) { merge_splits(THIS_THREAD, p, out, table, partials); }
