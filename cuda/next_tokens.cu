#include "common.cuh"

#include "../kernels/weights.h"
#include "../kernels/ranking.h"
#include "../kernels/random_sample.h"
#include "../kernels/processing.h"
#include "../kernels/logprobs.h"
#include "../kernels/rejection.h"

#define STAGE(name) KERNEL(next_tokens_##name, NextTokensParams, const char *input, u64 *table, char *scratch, u32 *result)

#define NEXT_TOKENS(T)                                                                            \
    STAGE(process_##T) { process_tile<T>(this_thread(), p, input, table, scratch); }              \
    STAGE(report_##T) { report_row<T>(this_thread(), p, input, table, scratch, result); }         \
    STAGE(reject_##T) {                                                                           \
        __shared__ Workspace space;                                                               \
        reject_drafts<T>(this_thread(), p, input, table, scratch, result, space);                 \
    }

NEXT_TOKENS(F32) NEXT_TOKENS(F16) NEXT_TOKENS(BF16)
