// The entry points of `gather`: one for each size of unit in bytes, and one that widens FP8.

#include "../gather.h"

#define GATHER(variant, Writer) KERNEL(gather_##variant, GatherParams) { gather<Writer>(THIS_THREAD, p, out, layer, pages); }

GATHER(1, Moving<u8>) GATHER(2, Moving<u16>) GATHER(4, Moving<u32>) GATHER(8, Moving<uint2>) GATHER(16, Moving<uint4>)
GATHER(F8E4M3, Widening)
