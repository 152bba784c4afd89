#include "common.cuh"

#include "../kernels/keep_accepted.h"

KERNEL(keep_accepted_moves, KeepAcceptedParams, char *memory, const u64 *table) {
    keep_accepted(this_thread(), p, memory, table);
}
