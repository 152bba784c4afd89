#include "common.cuh"

#include "../kernels/rows.h"
#include "../kernels/gated.h"

#define GATED(T)                                                                                  \
    KERNEL(gated_##T, GatedParams, char *out, const char *gate, const char *up) {                 \
        gated<T>(this_thread(), p, out, gate, up);                                                \
    }

GATED(F32) GATED(F16) GATED(BF16)
