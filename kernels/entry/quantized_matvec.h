// The entry points of the quantized matrix-vector product, for each type of `x` and for 1 or 4 of its rows.

#include "../quantized_tiles.h"
#include "../quantized_matvec.h"

#define MATVEC(T, ROWS, RESIDENT_BLOCKS)                                                                          \
    KERNEL_WITHIN(MATVEC_THREADS, RESIDENT_BLOCKS, quantized_matvec_##T##_##ROWS, MatvecParams) {                 \
        SHARED_VARIABLE float partials[MATVEC_THREADS / WARP * ROWS * TILE_OUTPUTS];                              \
        const Thread self = THIS_THREAD;                                                                          \
        const Share share = share_of(p.product, self.block, TILE_OUTPUTS, ROWS, weight0, weight1, weight2, weight3); \
        quantized_matvec<T, ROWS>(self, p.product, share, out, x, partials);                                      \
    }

// These are the most resident blocks with which no card spills registers.
MATVEC(F32, 1, 4) MATVEC(F16, 1, 5) MATVEC(BF16, 1, 5)
MATVEC(F32, 4, 2) MATVEC(F16, 4, 2) MATVEC(BF16, 4, 2)
