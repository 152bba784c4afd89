#include "attention/kernel.cuh"

FOR_EACH_FP8_TILING(FP8_ATTENTION_KERNEL, BF16)
