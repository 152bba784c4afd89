// The entry points of tensor-core attention for bf16 queries and an FP8 cache.

#include "attention/kernel.cuh"

FOR_EACH_FP8_TILING(FP8_ATTENTION_KERNEL, BF16)
