// The entry points of the strided gated activations, one for each element type.

#include "../rows.h"
#include "../gated.h"

#define GATED(T) KERNEL(gated_##T, GatedParams) { gated<T>(THIS_THREAD, p, out, gate, up); }

GATED(F32) GATED(F16) GATED(BF16)
