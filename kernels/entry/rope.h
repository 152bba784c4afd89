// The entry points of RoPE, one for each element type.

#include "../rows.h"
#include "../rope.h"

#define ROPE(T) KERNEL(rope_##T, RopeParams) { rope<T>(THIS_THREAD, p, out, x, cos_table, sin_table, table); }

ROPE(F32) ROPE(F16) ROPE(BF16)
