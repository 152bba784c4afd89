// Each kernel has a fault when `wrong` is 1, and none when it is 0. They run as two blocks of 64
// threads, on 128 inputs that count from 0.

#include <cassert>

#define KERNEL(name) extern "C" __global__ void name(const int *in, int *out, int wrong)
#define T threadIdx.x
#define I (blockIdx.x * 64 + threadIdx.x)

KERNEL(read_past_end) { out[I] = in[I + wrong]; }
KERNEL(write_before_start) { out[int(I) - wrong] = in[I]; }

KERNEL(shared_past_end) {
    __shared__ int first[64], second[64];
    first[T] = in[I];
    second[T] = 0;
    __syncthreads();
    out[I] = first[T + wrong] + second[T];
}

KERNEL(local_past_end) {
    volatile int values[64];
    for (int i = 0; i < 64; i++) values[i] = in[blockIdx.x * 64 + i];
    out[I] = values[T + wrong];
}

extern "C" __global__ void parameter_past_end(const int *in, int *out, const __grid_constant__ int wrong) {
    out[I] = in[I] + (&wrong)[T / 63 * wrong];
}

KERNEL(misaligned_global) {
    if (I < 32) ((int4 *)out)[I] = *(const int4 *)(in + 4 * I + (I == 3) * wrong);
}

KERNEL(misaligned_shared) {
    __shared__ int values[65];
    values[T] = in[I];
    __syncthreads();
    out[I] = *(int *)((char *)(values + T) + 2 * wrong);
}

KERNEL(uninitialised_global) { out[I] = (wrong ? out : in)[I]; }

// Only the block that runs second leaves a gap, so what the first wrote must not count.
KERNEL(uninitialised_shared) {
    __shared__ int values[64];
    if (T + 1 != 64 || blockIdx.x == 1 || !wrong) values[T] = in[I];
    __syncthreads();
    out[I] = values[T];
}

KERNEL(read_after_write) {
    __shared__ int values[64];
    values[T] = 0;
    __syncthreads();
    values[T ^ 32] = in[I ^ 32];
    if (!wrong) __syncthreads();
    out[I] = values[T];
}

KERNEL(write_after_read) {
    __shared__ volatile int value;
    if (T == 0) value = 0;
    __syncthreads();
    out[I] = in[I] + value;
    if (!wrong) __syncthreads();
    if (T == 31) value = 1;
}

KERNEL(race_in_warp) {
    __shared__ int values[64];
    values[T ^ 1] = in[I ^ 1];
    if (!wrong) __syncwarp();
    out[I] = values[T];
}

KERNEL(warp_barrier_too_narrow) {
    __shared__ int values[64];
    values[T ^ (wrong ? 16 : 8)] = in[I ^ 8];
    __syncwarp(T & 16 ? 0xffff0000 : 0xffff);
    out[I] = values[T];
}

KERNEL(race_on_a_byte) {
    __shared__ volatile unsigned char values[64];
    values[T >> wrong] = in[I];
    __syncthreads();
    out[I] = values[T];
}

KERNEL(read_during_atomics) {
    __shared__ int sum;
    if (T == 0) sum = 0;
    __syncthreads();
    atomicAdd(&sum, 1);
    if (!wrong) __syncthreads();
    out[I] = in[I] + sum - 64;
}

KERNEL(exit_before_barrier) {
    out[I] = in[I];
    if (wrong && T == 40) return;
    __syncthreads();
}

KERNEL(different_barriers) {
    if (wrong && T < 32) {
        asm volatile("bar.sync 0; // Distinct text keeps the compiler from merging the two.");
    } else {
        __syncthreads();
    }
    out[I] = in[I];
}

KERNEL(shuffle_with_absent_lane) {
    int value = in[I ^ 1];
    if (T % 32 < 16) value = __shfl_xor_sync(wrong ? 0x1ffff : 0xffff, value, 1);
    out[I] = T % 32 < 16 ? value : in[I];
}

KERNEL(vote_outside_mask) { out[I] = in[I] + ~__ballot_sync(~wrong, true); }

KERNEL(failed_assertion) {
    assert(!wrong);
    out[I] = in[I];
}

extern "C" __global__ void __launch_bounds__(64) bounded(const int *in, int *out, int) {
    extern __shared__ int values[];
    values[T] = in[I];
    __syncthreads();
    out[I] = values[T];
}

KERNEL(unknown_instruction) { asm volatile("pmevent 1;"); }

KERNEL(block_order) {
    if (T == 0) out[1 + atomicAdd(out, 1)] = blockIdx.x;
}
