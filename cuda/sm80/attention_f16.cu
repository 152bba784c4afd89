#include "attention/kernel.cuh"

FOR_EACH_TILING(ATTENTION_KERNEL, F16)
