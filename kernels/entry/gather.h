#include "../gather.h"

#define GATHER(bytes, Unit) KERNEL(gather_##bytes, GatherParams) { gather<Unit>(THIS_THREAD, p, out, layer, pages); }

GATHER(1, u8) GATHER(2, u16) GATHER(4, u32) GATHER(8, uint2) GATHER(16, uint4)
