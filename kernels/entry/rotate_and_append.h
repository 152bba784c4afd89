// The entry points of `rotate_and_append`: a dense and a strided kernel for each cache type.

#include "../rows.h"
#include "../rope.h"
#include "../rotate_and_append.h"

#define FORM(name, T, R, DENSE)                                                                   \
    KERNEL(rotate_and_append_##name, RotateAndAppendParams) {                                     \
        const NewHeadBuffers buffers = {rotated, cache, q, k, v};                                 \
        rotate_and_append<T, R, DENSE>(THIS_THREAD, p, buffers, cos_table, sin_table, table);     \
    }

#define BOTH_FORMS(T) FORM(dense_##T, T, DenseRow, true) FORM(strided_##T, T, Row, false)

BOTH_FORMS(F32) BOTH_FORMS(F16) BOTH_FORMS(BF16)

// New rows never come in FP8, so an FP8 cache always converts and has no dense kernel. Aligned rows
// still get vector loads and stores.
FORM(strided_F8E4M3, F8E4M3, Row, false)
