#include "common.metal"

#include "../kernels/rows.h"
#include "../kernels/rope.h"

#define ROPE(T)                                                                                   \
    KERNEL(rope_##T, RopeParams, device char *out [[buffer(1)]],                                  \
           device const char *x [[buffer(2)]], device const char *cos_table [[buffer(3)]],        \
           device const char *sin_table [[buffer(4)]], device const u32 *table [[buffer(5)]]) {   \
        rope<T>(THIS_THREAD, p, out, x, cos_table, sin_table, table);                             \
    }

ROPE(F32) ROPE(F16) ROPE(BF16)
