// The entry points of `scatter`: one that copies for each size of unit in bytes, and one that
// converts for each cache type.

#include "../scatter.h"

#define SCATTER(variant, Writer)                                                                  \
    KERNEL(scatter_##variant, ScatterParams) { scatter<Writer>(THIS_THREAD, p, k_cache, v_cache, k, v, table); }

SCATTER(1, Copying<u8>) SCATTER(2, Copying<u16>) SCATTER(4, Copying<u32>)
SCATTER(8, Copying<uint2>) SCATTER(16, Copying<uint4>)
SCATTER(F32, Converting<F32>) SCATTER(F16, Converting<F16>) SCATTER(BF16, Converting<BF16>)
SCATTER(F8E4M3, Converting<F8E4M3>)
