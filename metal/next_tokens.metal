#include "common.metal"

#include "../kernels/weights.h"
#include "../kernels/ranking.h"
#include "../kernels/random_sample.h"
#include "../kernels/processing.h"
#include "../kernels/logprobs.h"
#include "../kernels/rejection.h"

#define STAGE(name)                                                                               \
    KERNEL(next_tokens_##name, NextTokensParams, device const char *input [[buffer(1)]],          \
           device u64 *table [[buffer(2)]], device char *scratch [[buffer(3)]],                   \
           device u32 *result [[buffer(4)]])

#define NEXT_TOKENS(T)                                                                            \
    STAGE(process_##T) { process_tile<T>(THIS_THREAD, p, input, table, scratch); }                \
    STAGE(report_##T) { report_row<T>(THIS_THREAD, p, input, table, scratch, result); }           \
    STAGE(reject_##T) {                                                                           \
        threadgroup Workspace space;                                                              \
        reject_drafts<T>(THIS_THREAD, p, input, table, scratch, result, space);                   \
    }

NEXT_TOKENS(F32) NEXT_TOKENS(F16) NEXT_TOKENS(BF16)
