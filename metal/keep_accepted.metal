#include "common.metal"

#include "../kernels/keep_accepted.h"

KERNEL(keep_accepted_moves, KeepAcceptedParams, device char *memory [[buffer(1)]],
       device const u64 *table [[buffer(2)]]) {
    keep_accepted(THIS_THREAD, p, memory, table);
}
