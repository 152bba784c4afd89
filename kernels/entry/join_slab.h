// Copies the product with one slab of a quantized weight to its columns of the result, and adds the bias. A
// thread moves one pack.

#include "../quantized_tiles.h"

template <typename T>
INLINE void join_slab(Thread self, UNIFORM JoinSlabParams &p, GLOBAL char *out, GLOBAL const char *product, GLOBAL const char *weight) {
    u64 row = u64(self.block) * self.count + self.index;
    const u64 at = divmod(row, (p.outputs + PACK - 1) / PACK) * PACK;
    if (row >= p.rows) {
        return;
    }
    Pack<PACK> sums = load_pack<T, PACK>(product, Row{row * p.outputs, 1, p.outputs}, at, 0.0f);
    UNROLL for (int i = 0; i < PACK; i++) {
        if (at + i < p.outputs) {
            sums.values[i] += bias_of(p.weight, weight, u32(p.first_output + at + i));
        }
    }
    store_pack<T>(out, Row{row * p.columns + p.first_column, 1, p.outputs}, at, sums);
}

#define JOIN_SLAB(T) KERNEL(join_slab_##T, JoinSlabParams) { join_slab<T>(THIS_THREAD, p, out, product, weight); }

JOIN_SLAB(F32) JOIN_SLAB(F16) JOIN_SLAB(BF16)
