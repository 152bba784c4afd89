// The inline PTX of the tensor-core kernels: asynchronous copies, matrix loads and matrix products.

// ---- Asynchronous copies from global to shared memory. Shared addresses have 32 bits.

// Starts a copy of 16 bytes. With `zero_fill`, it writes zeros and reads nothing.
INLINE void cp_async(u32 to, const char *from, bool zero_fill) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 :
                 : "r"(to), "l"(from), "r"(u32(zero_fill))
                 : "memory");
}

// Makes a group of the copies that this thread has started since its last group.
INLINE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are unfinished. To read what other threads
// have copied, a barrier must follow.
template <int PENDING> INLINE void cp_async_wait_group() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// ---- Fragments. A warp holds a matrix as blocks of 8 × 8, and each lane has two adjacent elements of
// each block: those in row `lane / 4`, from column `2 * (lane % 4)` on.

// Loads four blocks. Lane `8 i + r` gives the address of row `r` of block `i`.
INLINE void ldmatrix(u32 (&blocks)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(address)
                 : "memory");
}

INLINE void ldmatrix_trans(u32 (&blocks)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(address)
                 : "memory");
}

// Loads two blocks. The first 16 lanes give the addresses of their rows.
INLINE void ldmatrix(u32 (&blocks)[2], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(blocks[0]), "=r"(blocks[1]) : "r"(address) : "memory");
}

INLINE void ldmatrix_trans(u32 (&blocks)[2], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(blocks[0]), "=r"(blocks[1])
                 : "r"(address)
                 : "memory");
}

// Picks bytes `low` and `high` of `bytes`, and sign-extends each into one half of the result.
INLINE u32 prmt_sign_extend(u32 bytes, int low, int high) {
    u32 halves;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(bytes), "r"(0x8080 | high * 0x1100 | low * 0x11));
    return halves;
}

// The tensor-core operations on elements of type T, which is BF16 or F16. Any other type is a
// compile error.
//
//   mma            sums (16 × 8, in f32) += left (16 × 16) × right (16 × 8). The blocks of `left`
//                  go down and then across, and `right` is given transposed.
//   round_pair     Rounds two floats to a pair of elements in one register.
//   ONES           A pair of ones.
//   fma_pairs      Computes `a * b + c` on each half of three pairs.
//
// The other constants are for `widen_fp8`.
template <typename T> struct TensorCore;

#define TENSOR_CORE(T, type, ones, mantissa_bits, fp8_bias, fp8_overflow)                                 \
    template <> struct TensorCore<T> {                                                                    \
        static constexpr u32 ONES = ones, FP8_BIAS = fp8_bias, FP8_OVERFLOW = fp8_overflow;               \
        static constexpr int MANTISSA_BITS = mantissa_bits;                                               \
        static INLINE void mma(float (&sums)[4], const u32 (&left)[4], u32 right0, u32 right1) {          \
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

// FP8_BIAS is a pair of 2^120 in bf16, and of 2^8 in f16. FP8_OVERFLOW is a pair of 140 × 2^112 in
// bf16, and of 140 in f16.
TENSOR_CORE(BF16, "bf16", 0x3f803f80, 7, 0x7b807b80, 0x7b0c7b0c)
TENSOR_CORE(F16, "f16", 0x3c003c00, 10, 0x5c005c00, 0x58605860)

// Widens the FP8 bytes `low` and `high` of `bytes` to a pair of elements. compute_80 has no
// instruction for that. So this shifts the fields into place, and corrects the exponent's bias by a
// product with FP8_BIAS, which is exact for subnormal numbers too.
//
// Those steps turn a NaN into 480, just above the largest finite value, 448. The product with
// FP8_OVERFLOW overflows for 480 and not for 448, and infinity times zero restores the NaN.
// Products are used because the integer unit, at half their rate, is what limits the loop.
template <typename Core> INLINE u32 widen_fp8(u32 bytes, int low, int high) {
    constexpr int SHIFT = Core::MANTISSA_BITS - 3;
    constexpr u32 SIGNS = 0x80008000;
    constexpr u32 MINUS_ZEROS = SIGNS;
    const u32 fields = prmt_sign_extend(bytes, low, high) << SHIFT & (SIGNS | 0x007f007f << SHIFT);
    const u32 pair = Core::fma_pairs(fields, Core::FP8_BIAS, MINUS_ZEROS);
    return Core::fma_pairs(Core::fma_pairs(pair, Core::FP8_OVERFLOW, MINUS_ZEROS), 0, pair);
}

INLINE float fast_rcp(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
