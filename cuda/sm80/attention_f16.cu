// The entry points of tensor-core attention for f16 queries and an f16 cache.

#include "attention/kernel.cuh"

FOR_EACH_TILING(ATTENTION_KERNEL, F16)
