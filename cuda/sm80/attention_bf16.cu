// The entry points of tensor-core attention for bf16 queries and a bf16 cache.

#include "attention/kernel.cuh"

FOR_EACH_TILING(ATTENTION_KERNEL, BF16)
