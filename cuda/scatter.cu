#include "common.cuh"

#include "../kernels/scatter.h"

#define SCATTER(variant, Writer)                                                                  \
    KERNEL(scatter_##variant, ScatterParams, char *k_cache, char *v_cache, const char *k,         \
           const char *v, const CachePlace *places) {                                             \
        scatter<Writer>(this_thread(), p, k_cache, v_cache, k, v, places);                        \
    }

SCATTER(1, Copying<u8>) SCATTER(2, Copying<u16>) SCATTER(4, Copying<u32>)
SCATTER(8, Copying<uint2>) SCATTER(16, Copying<uint4>)
SCATTER(F32, Converting<F32>) SCATTER(F16, Converting<F16>) SCATTER(BF16, Converting<BF16>)
