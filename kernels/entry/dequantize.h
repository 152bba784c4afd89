// The entry points that dequantize rows of a weight.

#include "../quantized_tiles.h"
#include "../dequantize.h"

KERNEL(dequantize_slab, DequantizeParams) { unpack_slab(THIS_THREAD, p, out, weight); }
KERNEL(dequantize_embedding, DequantizeParams) { unpack_embedding(THIS_THREAD, p, out, weight, ids); }
