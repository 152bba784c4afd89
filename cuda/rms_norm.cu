#include "common.cuh"

#include "../kernels/rows.h"
#include "../kernels/rms_norm.h"

#define RMS_NORM(T, W)                                                                            \
    KERNEL(rms_norm_##T##_##W, RmsNormParams, char *out, const char *x, const char *weight) {     \
        __shared__ float partials[MAX_WARPS];                                                     \
        rms_norm<T, W>(this_thread(), p, out, x, weight, partials);                               \
    }

RMS_NORM(F32, F32) RMS_NORM(F32, F16) RMS_NORM(F32, BF16)
RMS_NORM(F16, F32) RMS_NORM(F16, F16) RMS_NORM(F16, BF16)
RMS_NORM(BF16, F32) RMS_NORM(BF16, F16) RMS_NORM(BF16, BF16)
