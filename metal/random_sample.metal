#include "common.metal"

#include "../kernels/weights.h"
#include "../kernels/ranking.h"
#include "../kernels/random_sample.h"

#define STAGE(name)                                                                               \
    KERNEL(random_sample_##name, RandomSampleParams, device const char *logits [[buffer(1)]],     \
           device RowSelection *selections [[buffer(2)]], device TileSummary *tiles [[buffer(3)]], \
           device u32 *tokens [[buffer(4)]])

#define RANDOM_SAMPLE(T)                                                                          \
    STAGE(maxima_##T) { find_maxima<T>(THIS_THREAD, p, logits, selections, tiles); }              \
    STAGE(masses_##T) { find_masses<T>(THIS_THREAD, p, logits, selections, tiles); }              \
    STAGE(draw_##T) {                                                                             \
        threadgroup Workspace space;                                                              \
        draw_token<T>(THIS_THREAD, p, logits, selections, tiles, tokens, space);                  \
    }

RANDOM_SAMPLE(F32) RANDOM_SAMPLE(F16) RANDOM_SAMPLE(BF16)
