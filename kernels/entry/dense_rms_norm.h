// The entry points of the dense RMS norm: one for each type of rows (`T`) and of weight (`W`), with
// and without a residual, and for 16 or 32 elements per thread.

#include "../rows.h"
#include "../rms_norm.h"

#define VARIANT(name, T, W, ADDS, ELEMENTS)                                                       \
    KERNEL(dense_rms_norm_##name##_##ELEMENTS, DenseRmsNormParams) {                              \
        SHARED_VARIABLE float partials[MAX_WARPS];                                                \
        dense_rms_norm<T, W, ADDS, ELEMENTS>(THIS_THREAD, p, out, x, residual, weight, partials); \
    }

static_assert(HELD == 32, "the longest rows have no kernel");

#define RMS_NORM(T, W)                                                                            \
    VARIANT(T##_##W, T, W, false, 16) VARIANT(add_##T##_##W, T, W, true, 16)                      \
    VARIANT(T##_##W, T, W, false, 32) VARIANT(add_##T##_##W, T, W, true, 32)

RMS_NORM(F32, F32) RMS_NORM(F32, F16) RMS_NORM(F32, BF16)
RMS_NORM(F16, F32) RMS_NORM(F16, F16) RMS_NORM(F16, BF16)
RMS_NORM(BF16, F32) RMS_NORM(BF16, F16) RMS_NORM(BF16, BF16)
