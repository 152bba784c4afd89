// The entry points of the strided RMS norm: one for each type of rows (`T`) and of weight (`W`),
// with and without a residual.

#include "../rows.h"
#include "../rms_norm.h"

#define VARIANT(name, T, W, ADDS)                                                                 \
    KERNEL(rms_norm_##name, RmsNormParams) {                                                      \
        SHARED_VARIABLE float partials[MAX_WARPS];                                                \
        rms_norm<T, W, ADDS>(THIS_THREAD, p, out, x, residual, weight, partials);                 \
    }

#define RMS_NORM(T, W) VARIANT(T##_##W, T, W, false) VARIANT(add_##T##_##W, T, W, true)

RMS_NORM(F32, F32) RMS_NORM(F32, F16) RMS_NORM(F32, BF16)
RMS_NORM(F16, F32) RMS_NORM(F16, F16) RMS_NORM(F16, BF16)
RMS_NORM(BF16, F32) RMS_NORM(BF16, F16) RMS_NORM(BF16, BF16)
