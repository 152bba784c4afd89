// The entry points of the three kernels of random_sample.h, for each type of logits.

#include "../weights.h"
#include "../ranking.h"
#include "../random_sample.h"

#define STAGE(name) KERNEL(random_sample_##name, RandomSampleParams)

#define RANDOM_SAMPLE(T)                                                                          \
    STAGE(maxima_##T) { find_maxima<T>(THIS_THREAD, p, logits, selections, tiles); }              \
    STAGE(masses_##T) { find_masses<T>(THIS_THREAD, p, logits, selections, tiles); }              \
    STAGE(draw_##T) {                                                                             \
        SHARED_VARIABLE SharedStorage smem;                                                       \
        draw_token<T>(THIS_THREAD, p, logits, selections, tiles, tokens, smem);                   \
    }

RANDOM_SAMPLE(F32) RANDOM_SAMPLE(F16) RANDOM_SAMPLE(BF16)
