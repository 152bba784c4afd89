// Asynchronous copies and matrices. The kernels with a `wrong` argument follow the rules of faults.cu.

#define KERNEL(name) extern "C" __global__ void name(const int *in, int *out, int wrong)
#define T threadIdx.x
#define I (blockIdx.x * 64 + threadIdx.x)

__device__ unsigned address(const volatile void *shared) { return __cvta_generic_to_shared((const void *)shared); }

__device__ void copy(volatile int *to, const int *from, bool zero_fill = false) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }"
                 :: "r"(address(to)), "l"(from), "r"(int(zero_fill)) : "memory");
}
__device__ void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ void wait() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
__device__ void wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

KERNEL(read_before_the_wait) {
    __shared__ volatile int values[64];
    copy(values + T, in + I);
    commit();
    // A barrier does not finish a copy.
    __syncthreads();
    if (!wrong) wait<0>();
    out[I] = values[T];
    wait<0>();
}

KERNEL(write_before_the_wait) {
    __shared__ volatile int values[64];
    copy(values + T, in);
    if (!wrong) wait_all();
    values[T] = in[I];
    wait_all();
    out[I] = values[T];
}

KERNEL(two_copies_to_one_place) {
    __shared__ volatile int values[64];
    copy(values + T, in);
    if (!wrong) wait_all();
    copy(values + T, in + I);
    wait_all();
    out[I] = values[T];
}

// An empty group counts.
KERNEL(read_of_a_pending_group) {
    __shared__ volatile int values[64];
    copy(values + T, in + I);
    commit();
    if (!wrong) commit();
    wait<1>();
    out[I] = values[T];
    wait<0>();
}

KERNEL(wait_without_a_group) {
    __shared__ volatile int values[64];
    copy(values + T, in + I);
    if (!wrong) commit();
    wait<0>();
    out[I] = values[T];
    wait_all();
}

KERNEL(exit_before_the_wait) {
    __shared__ volatile int values[64];
    copy(values + T, in + I);
    if (!wrong) wait_all();
    out[I] = in[I];
}

KERNEL(barrier_before_the_wait) {
    __shared__ volatile int values[64];
    copy(values + (T ^ 1), in + (I ^ 1));
    __syncthreads();
    wait_all();
    if (!wrong) __syncthreads();
    out[I] = values[T];
}

KERNEL(copy_over_a_read) {
    __shared__ volatile int values[64];
    values[T] = in[I];
    __syncthreads();
    out[I] = values[T];
    if (!wrong) __syncthreads();
    copy(values + (T ^ 32), in);
    wait_all();
}

KERNEL(copy_past_the_end) {
    __shared__ volatile int values[64];
    copy(values + T, in + 128, !wrong);
    wait_all();
    out[I] = in[I] + values[T];
}

KERNEL(misaligned_copy) {
    __shared__ __align__(16) int values[64];
    if (T < 15) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address(values + 4 * T)), "l"(in + wrong));
    wait_all();
    out[I] = in[I];
}

// Each lane gets back the word that it wrote, but the row is read for the whole warp.
KERNEL(matrix_load_without_a_barrier) {
    __shared__ __align__(16) volatile int values[64];
    values[T] = in[I];
    if (!wrong) __syncwarp();
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                 : "=r"(out[I]) : "r"(address(values + T / 32 * 32 + T % 8 * 4)) : "memory");
}

KERNEL(matrix_load_with_an_absent_lane) {
    __shared__ __align__(16) volatile int values[64];
    values[T] = in[I];
    __syncwarp();
    if (wrong && T == 40) return;
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                 : "=r"(out[I]) : "r"(address(values + T / 32 * 32 + T % 8 * 4)) : "memory");
}

// One warp. `in` holds A of 16 × 16 and B of 16 × 8, both by rows, and `out` gets A B + 0.5 by rows.
#define PRODUCT(name, type)                                                                                        \
    extern "C" __global__ void name(const unsigned short *in, float *out, int) {                                   \
        __shared__ __align__(16) unsigned short elements[384];                                                     \
        for (int i = T; i < 384; i += 32) elements[i] = in[i];                                                     \
        __syncwarp();                                                                                              \
        unsigned a[4], b[2];                                                                                       \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"                               \
                     : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])                                              \
                     : "r"(address(elements + T % 16 * 16 + T / 16 * 8)) : "memory");                              \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"                               \
                     : "=r"(b[0]), "=r"(b[1]) : "r"(address(elements + 256 + T % 16 * 8)) : "memory");             \
        float *d = out + T / 4 * 8 + T % 4 * 2;                                                                    \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "  \
            "{%10,%10,%10,%10};"                                                                                   \
            : "=f"(d[0]), "=f"(d[1]), "=f"(d[64]), "=f"(d[65])                                                     \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(0.5f));                        \
    }

PRODUCT(product_bf16, "bf16")
PRODUCT(product_f16, "f16")
