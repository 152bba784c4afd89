// The entry points of plain attention: one for each cache type and head width, and the merge.

#include "../scoring.h"
#include "../attention_common.h"
#include "../attention.h"

// A block has only one warp, so the launch bound serves only to limit each thread's registers.
// Heads of 256 and more need over 128 registers, and most of all with an FP8 cache.
#define BOUND(T, WIDTH) (WIDTH < 256 ? MAX_THREADS : sizeof(T::Bits) == 1 ? 256 : 384)

#define ATTENTION(T, WIDTH, ROWS)                                                                 \
    KERNEL_WITHIN(BOUND(T, WIDTH), 1, attention_##T##_##WIDTH, AttentionParams) {                 \
        SHARED_VARIABLE AttentionShared<WIDTH, ROWS> shared;                                      \
        attention<T, WIDTH, ROWS>(THIS_THREAD, p, out, q, cache, sinks, table, partials, shared); \
    }

#define EVERY_WIDTH(T)                                                                            \
    ATTENTION(T, 64, ROWS_PER_WARP) ATTENTION(T, 128, ROWS_PER_WARP)                              \
    ATTENTION(T, 256, ROWS_PER_WARP) ATTENTION(T, 512, WIDEST_ROWS_PER_WARP)

EVERY_WIDTH(F32) EVERY_WIDTH(F16) EVERY_WIDTH(BF16) EVERY_WIDTH(F8E4M3)

KERNEL(attention_merge, AttentionParams) { merge_splits(THIS_THREAD, p, out, sinks, table, partials); }
