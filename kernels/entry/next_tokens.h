// The entry points of the kernels that `Sampler` runs before and after those of random_sample.h.
// `T` is the type of the launch's input: the logits, or for `reject` the draft's probabilities.

#include "../weights.h"
#include "../ranking.h"
#include "../random_sample.h"
#include "../processing.h"
#include "../logprobs.h"
#include "../rejection.h"
#include "../distribution.h"

#define STAGE(name) KERNEL(next_tokens_##name, NextTokensParams)

#define NEXT_TOKENS(T)                                                                            \
    STAGE(process_##T) { process_tile<T>(THIS_THREAD, p, input, table, scratch); }                \
    STAGE(report_##T) { report_row<T>(THIS_THREAD, p, input, table, scratch, result); }           \
    STAGE(reject_##T) {                                                                           \
        SHARED_VARIABLE SharedStorage smem;                                                       \
        reject_drafts<T>(THIS_THREAD, p, input, table, scratch, result, smem);                    \
    }

NEXT_TOKENS(F32) NEXT_TOKENS(F16) NEXT_TOKENS(BF16)

STAGE(distribution) {
    SHARED_VARIABLE SharedStorage smem;
    write_distribution(THIS_THREAD, p, *(GLOBAL const u32 *)input, table, scratch, (GLOBAL char *)result, smem);
}
