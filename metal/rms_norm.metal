#include "common.metal"

#include "../kernels/rows.h"
#include "../kernels/rms_norm.h"

#define RMS_NORM(T, W)                                                                            \
    KERNEL(rms_norm_##T##_##W, RmsNormParams, device char *out [[buffer(1)]],                     \
           device const char *x [[buffer(2)]], device const char *weight [[buffer(3)]]) {         \
        threadgroup float partials[MAX_WARPS];                                                    \
        rms_norm<T, W>(THIS_THREAD, p, out, x, weight, partials);                                 \
    }

RMS_NORM(F32, F32) RMS_NORM(F32, F16) RMS_NORM(F32, BF16)
RMS_NORM(F16, F32) RMS_NORM(F16, F16) RMS_NORM(F16, BF16)
RMS_NORM(BF16, F32) RMS_NORM(BF16, F16) RMS_NORM(BF16, BF16)
