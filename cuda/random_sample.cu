#include "common.cuh"

#include "../kernels/weights.h"
#include "../kernels/ranking.h"
#include "../kernels/random_sample.h"

#define STAGE(name) \
    KERNEL(random_sample_##name, RandomSampleParams, const char *logits, RowSelection *selections, TileSummary *tiles, u32 *tokens)

#define RANDOM_SAMPLE(T)                                                                          \
    STAGE(maxima_##T) { find_maxima<T>(this_thread(), p, logits, selections, tiles); }            \
    STAGE(masses_##T) { find_masses<T>(this_thread(), p, logits, selections, tiles); }            \
    STAGE(draw_##T) {                                                                             \
        __shared__ Workspace space;                                                               \
        draw_token<T>(this_thread(), p, logits, selections, tiles, tokens, space);                \
    }

RANDOM_SAMPLE(F32) RANDOM_SAMPLE(F16) RANDOM_SAMPLE(BF16)
