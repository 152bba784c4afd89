#include "common.metal"

#include "../kernels/rows.h"
#include "../kernels/gated.h"

#define GATED(T)                                                                                  \
    KERNEL(gated_##T, GatedParams, device char *out [[buffer(1)]],                                \
           device const char *gate [[buffer(2)]], device const char *up [[buffer(3)]]) {          \
        gated<T>(THIS_THREAD, p, out, gate, up);                                                  \
    }

GATED(F32) GATED(F16) GATED(BF16)
