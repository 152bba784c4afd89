#include "common.cuh"

#include "../kernels/rows.h"
#include "../kernels/causal_softmax.h"

#define CAUSAL_SOFTMAX(T)                                                                         \
    KERNEL(causal_softmax_##T, CausalSoftmaxParams, char *out, const char *x) {                   \
        __shared__ float maxima[MAX_WARPS], sums[MAX_WARPS];                                      \
        causal_softmax<T>(this_thread(), p, out, x, maxima, sums);                                \
    }

CAUSAL_SOFTMAX(F32) CAUSAL_SOFTMAX(F16) CAUSAL_SOFTMAX(BF16)
