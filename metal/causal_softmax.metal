#include "common.metal"

#include "../kernels/rows.h"
#include "../kernels/causal_softmax.h"

#define CAUSAL_SOFTMAX(T)                                                                         \
    KERNEL(causal_softmax_##T, CausalSoftmaxParams, device char *out [[buffer(1)]],               \
           device const char *x [[buffer(2)]]) {                                                  \
        threadgroup float maxima[MAX_WARPS];                                                      \
        threadgroup float sums[MAX_WARPS];                                                        \
        causal_softmax<T>(THIS_THREAD, p, out, x, maxima, sums);                                  \
    }

CAUSAL_SOFTMAX(F32) CAUSAL_SOFTMAX(F16) CAUSAL_SOFTMAX(BF16)
