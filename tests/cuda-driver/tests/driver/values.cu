// Instructions whose results are easy to get subtly wrong. Each kernel maps 64 bits to 64 bits.

#include <cuda_fp16.h>

using u64 = unsigned long long;

#define MAP(name, ...)                                                \
    extern "C" __global__ void name(const u64 *in, u64 *out, int n) { \
        const int i = blockIdx.x * blockDim.x + threadIdx.x;          \
        const u64 x = in[i];                                          \
        const unsigned low = x, high = x >> 32;                       \
        const float a = __uint_as_float(low);                         \
        const float b = __uint_as_float(high);                        \
        (void)a, (void)b;                                             \
        out[i] = (__VA_ARGS__);                                       \
    }

MAP(to_half, __half_as_ushort(__float2half_rn(a)))
MAP(to_half_down, __half_as_ushort(__float2half_rd(a)))
MAP(from_half, __float_as_uint(__half2float(__ushort_as_half(low))))
MAP(u64_to_float, __float_as_uint(__ull2float_rn(x)))
MAP(u64_to_float_down, __float_as_uint(__ull2float_rz(x)))
MAP(float_to_int, unsigned(__float2int_rn(a)))
MAP(fma_down, __float_as_uint(__fmaf_rd(a, a, b)))
MAP(exponential, __float_as_uint(expf(a)))
MAP(cosine, __float_as_uint(cosf(a)))
MAP(high_product, __mul64hi(x, 1ll << 40))
MAP(permute, __byte_perm(low, high, 0x1740))
MAP(shuffle_up, __shfl_up_sync(~0u, x, 3, 8))
MAP(shuffle_down, __shfl_down_sync(~0u, x, 3, 8))
MAP(shuffle_index, __shfl_sync(~0u, x, 11, 8))
MAP(count_odd, __syncthreads_count(low & 1))

// Lanes leave the loop at different times, and must meet again for the shuffle.
__device__ u64 collatz_steps(u64 x) {
    u64 steps = 0;
    for (; x > 1; steps++) x = x % 2 ? 3 * x + 1 : x / 2;
    return steps;
}
MAP(diverge, __shfl_xor_sync(~0u, collatz_steps(x), 1))
