// The entry points of the dense causal softmax, one for each element type.

#include "../rows.h"
#include "../scoring.h"
#include "../causal_softmax.h"

#define CAUSAL_SOFTMAX(T)                                                                         \
    KERNEL(dense_causal_softmax_##T, DenseCausalSoftmaxParams) {                                  \
        SHARED_VARIABLE float maxima[MAX_WARPS];                                                  \
        SHARED_VARIABLE float sums[MAX_WARPS];                                                    \
        dense_causal_softmax<T>(THIS_THREAD, p, out, x, maxima, sums);                            \
    }

CAUSAL_SOFTMAX(F32) CAUSAL_SOFTMAX(F16) CAUSAL_SOFTMAX(BF16)
