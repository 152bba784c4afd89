#include "../scoring.h"
#include "../attention.h"

// A block is far smaller than its bound, which only limits the registers. Heads of 256 need more than 128.
#define ATTENTION(T, WIDTH, ROWS)                                                                 \
    KERNEL_WITHIN(WIDTH >= 256 ? 384 : MAX_THREADS, 1, attention_##T##_##WIDTH, AttentionParams) { \
        SHARED_VARIABLE AttentionShared<WIDTH, ROWS> shared;                                      \
        attention<T, WIDTH, ROWS>(THIS_THREAD, p, out, q, cache, table, partials, shared);        \
    }

#define EVERY_WIDTH(T)                                                                            \
    ATTENTION(T, 64, ROWS_PER_WARP) ATTENTION(T, 128, ROWS_PER_WARP)                              \
    ATTENTION(T, 256, ROWS_PER_WARP) ATTENTION(T, 512, WIDEST_ROWS_PER_WARP)

EVERY_WIDTH(F32) EVERY_WIDTH(F16) EVERY_WIDTH(BF16)

KERNEL(attention_merge, AttentionParams) { merge_splits(THIS_THREAD, p, out, table, partials); }
