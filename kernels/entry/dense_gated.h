// The entry points of the dense gated activations, one for each element type.

#include "../rows.h"
#include "../gated.h"

#define GATED(T) KERNEL(dense_gated_##T, DenseGatedParams) { dense_gated<T>(THIS_THREAD, p, out, gate, up); }

GATED(F32) GATED(F16) GATED(BF16)
