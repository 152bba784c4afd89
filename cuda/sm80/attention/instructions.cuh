// The inline PTX of tensor-core attention: asynchronous copies, matrix loads and matrix products.

// ---- Asynchronous copies from global to shared memory. Shared addresses have 32 bits.

// Starts a copy of 16 bytes. With `zero_fill`, it writes zeros and reads nothing.
INLINE void copy_async(u32 to, const char *from, bool zero_fill) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 :
                 : "r"(to), "l"(from), "r"(u32(zero_fill))
                 : "memory");
}

// Makes a group of the copies that this thread has started since its last group.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are unfinished. Other threads need a barrier too.
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// ---- Fragments. A warp holds a matrix as blocks of 8 × 8, and each lane has two adjacent elements of
// each block: those in row `lane / 4`, from column `2 * (lane % 4)` on.

// Loads four blocks. Lane `8 i + r` gives the address of row `r` of block `i`.
INLINE void load_blocks(u32 (&blocks)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(address)
                 : "memory");
}

INLINE void load_transposed_blocks(u32 (&blocks)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(address)
                 : "memory");
}

// The same for two blocks, whose rows the first 16 lanes give.
INLINE void load_blocks(u32 (&blocks)[2], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(blocks[0]), "=r"(blocks[1]) : "r"(address) : "memory");
}

INLINE void load_transposed_blocks(u32 (&blocks)[2], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(blocks[0]), "=r"(blocks[1])
                 : "r"(address)
                 : "memory");
}

// Two of a word's four bytes, each with its sign extended to 16 bits.
INLINE u32 extend_bytes(u32 word, int low, int high) {
    u32 halves;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(word), "r"(0x8080 | high * 0x1100 | low * 0x11));
    return halves;
}

// What the tensor cores can do with elements of type T. Any other type is a compile error.
//
//   multiply_add   sums (16 × 8, in f32) += left (16 × 16) × right (16 × 8). The blocks of `left` go
//                  down and then across, and `right` is given transposed.
//   round_pair     Two floats as two elements in one register.
//   ONES           Such a pair of ones.
//   fma_pairs      `a * b + c` for each half of such pairs.
//
// The other constants are for `widen_fp8`.
template <typename T> struct TensorCore;

#define TENSOR_CORE(T, type, ones, mantissa_bits, fp8_bias, fp8_overflow)                                 \
    template <> struct TensorCore<T> {                                                                    \
        static constexpr u32 ONES = ones, FP8_BIAS = fp8_bias, FP8_OVERFLOW = fp8_overflow;               \
        static constexpr int MANTISSA_BITS = mantissa_bits;                                               \
        static INLINE void multiply_add(float (&sums)[4], const u32 (&left)[4], u32 right0, u32 right1) { \
            asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                            \
                "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                   \
                : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
                : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1));      \
        }                                                                                                 \
        static INLINE u32 round_pair(float low, float high) {                                             \
            u32 pair;                                                                                     \
            asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));                  \
            return pair;                                                                                  \
        }                                                                                                 \
        static INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {                                                \
            asm("fma.rn." type "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));                          \
            return a;                                                                                     \
        }                                                                                                 \
    };

// The last two constants are pairs of 2^120 and of 140 × 2^112, and then of 2^8 and of 140.
TENSOR_CORE(BF16, "bf16", 0x3f803f80, 7, 0x7b807b80, 0x7b0c7b0c)
TENSOR_CORE(F16, "f16", 0x3c003c00, 10, 0x5c005c00, 0x58605860)

// Two of a word's four bytes of FP8, as a pair of elements. compute_80 has no instruction for that, so this
// moves the fields into place, and mends the exponent's bias by a product, which is exact for subnormal numbers too.
//
// That makes 480 of a NaN. The second product overflows for 480 and not for 448, and infinity times zero is NaN
// again. Products do this because the integer unit, at half their rate, is what limits the loop.
template <typename Core> INLINE u32 widen_fp8(u32 word, int low, int high) {
    constexpr int SHIFT = Core::MANTISSA_BITS - 3;
    constexpr u32 SIGNS = 0x80008000, MINUS_ZEROS = SIGNS;
    const u32 fields = extend_bytes(word, low, high) << SHIFT & (SIGNS | 0x007f007f << SHIFT);
    const u32 pair = Core::fma_pairs(fields, Core::FP8_BIAS, MINUS_ZEROS);
    return Core::fma_pairs(Core::fma_pairs(pair, Core::FP8_OVERFLOW, MINUS_ZEROS), 0, pair);
}

INLINE float approximate_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
