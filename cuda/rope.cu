#include "common.cuh"

#include "../kernels/rows.h"
#include "../kernels/rope.h"

#define ROPE(T)                                                                                   \
    KERNEL(rope_##T, RopeParams, char *out, const char *x, const char *cos_table,                 \
           const char *sin_table, const u32 *table) {                                             \
        rope<T>(this_thread(), p, out, x, cos_table, sin_table, table);                           \
    }

ROPE(F32) ROPE(F16) ROPE(BF16)
