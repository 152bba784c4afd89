// The mixed-input matrix product (W4A16 and its kin) on tensor cores, for a batch of rows. As in Marlin, the
// weights go from global memory to registers, and are unpacked there to the type of `x`.
//
// A thread block takes 32 outputs, which are 8 tiles, and 8 × GROUPS rows of `x`. Its warps split the inputs
// (split-K): in each step a warp takes four blocks, and lane `4 g + t` holds the cell of tile `g` and block
// `t`. It loads its next cell while it unpacks this one. At the end the warps' sums meet in shared memory.
//
// The weights are the left operand of `mma`, so that a batch is padded to 8 rows and not 16. The instruction
// wants two of its rows and four of its 16 inputs from each lane. A sum does not care which inputs those are,
// as long as both operands agree. So a lane gives four adjacent inputs of its own block, of the weight and of
// row `g` of `x` alike, and nothing has to be shuffled or transposed.

#include "../../kernels/quantized_tiles.h"
#include "instructions.cuh"

constexpr u32 WARPS = MMA_THREADS / WARP;
// The number of blocks that a warp takes in one step.
constexpr u32 STEP_BLOCKS = 4;
// The number of rows of `x` in one `mma`.
constexpr u32 GROUP_ROWS = 8;
// A tile's rows go into the products in pairs.
constexpr int PAIRS = TILE_OUTPUTS / 2;

static_assert(MMA_OUTPUTS == WARP / STEP_BLOCKS * TILE_OUTPUTS, "a warp covers other outputs");

template <typename T, int GROUPS, typename Layout>
INLINE void multiply(Thread self, const QuantizedProduct &p, Share share, const char *x, float (&sums)[GROUPS][PAIRS][4]) {
    typedef TensorCore<T> Core;
    constexpr bool BIASED = Layout::CAN_BE_BIASED;
    const TiledWeight &w = p.weights[share.weight_index];
    const u32 g = self.lane / STEP_BLOCKS;
    const u32 t = self.lane % STEP_BLOCKS;
    // Every lane must take part in `mma`. So one past the last tile or block reads the last again. The results
    // of such a tile are dropped, and such a block is multiplied by zeros.
    const char *tile = tile_at(w, share.weight, umin(share.first_output + g * TILE_OUTPUTS, w.outputs - 1) / TILE_OUTPUTS);
    u32 first_block = self.warp * STEP_BLOCKS;
    Cell<Layout> next = load_cell<Layout>(w, tile, umin(first_block + t, w.blocks - 1));
    NO_UNROLL while (first_block < w.blocks) {
        const u32 block = first_block + t;
        const Cell<Layout> cell = next;
        first_block += WARPS * STEP_BLOCKS;
        next = load_cell<Layout>(w, tile, umin(first_block + t, w.blocks - 1));
        const Scales scales = decoded<BIASED>(w, cell.scales);

        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            // An octet is two products deep.
            u32 left[2][PAIRS][4];
            UNROLL for (int output = 0; output < TILE_OUTPUTS; output++) {
                const Pack<OCTET> weights = scaled(cell_values<BIASED>(w, cell, output, octet), scales.scale[octet / 2][output], scales.min[octet / 2][output]);
                UNROLL for (int i = 0; i < OCTET; i += 2) {
                    left[i / 4][output / 2][i % 4 + output % 2] = Core::round_pair(weights.values[i], weights.values[i + 1]);
                }
            }
            UNROLL for (int group = 0; group < GROUPS; group++) {
                Packed<T, OCTET> right = {};
                if (block < w.blocks) {
                    right = load_packed<T, OCTET>(x, row_of_x(p, share.first_row + group * GROUP_ROWS + g), u64(block) * BLOCK_INPUTS + octet * OCTET, 0.0f);
                }
                UNROLL for (int depth = 0; depth < 2; depth++) {
                    UNROLL for (int pair = 0; pair < PAIRS; pair++) {
                        Core::mma(sums[group][pair], left[depth][pair], right.words[2 * depth], right.words[2 * depth + 1]);
                    }
                }
            }
        }
    }
}

template <typename T, int GROUPS> INLINE void quantized_mma(Thread self, const QuantizedProduct &p, Share share, char *out, const char *x) {
    constexpr u32 ROWS = GROUPS * GROUP_ROWS;
    // With a row's outputs a multiple of 32 apart, the four lanes of a tile would store to one bank.
    __shared__ float partials[WARPS][ROWS][MMA_OUTPUTS + 1];
    const TiledWeight &w = p.weights[share.weight_index];
    float sums[GROUPS][PAIRS][4] = {};
#define MULTIPLY(LOW, HIGH, LEVELS)                                                    \
    if (HAS_CODE_LAYOUT(w, LOW, HIGH, LEVELS)) {                                       \
        multiply<T, GROUPS, CodeLayout<LOW, HIGH, LEVELS>>(self, p, share, x, sums);   \
    }
    FOR_EACH_CODE_LAYOUT(MULTIPLY)
#undef MULTIPLY

    // Lane `4 g + t` has the outputs of tile `g`, for rows `2 t` and `2 t + 1` of each group.
    UNROLL for (int group = 0; group < GROUPS; group++) {
        UNROLL for (int output = 0; output < TILE_OUTPUTS; output++) {
            UNROLL for (int i = 0; i < 2; i++) {
                const u32 row = group * GROUP_ROWS + self.lane % 4 * 2 + i;
                partials[self.warp][row][self.lane / 4 * TILE_OUTPUTS + output] = sums[group][output / 2][output % 2 * 2 + i];
            }
        }
    }
    __syncthreads();
    NO_UNROLL for (u32 row = self.warp; row < ROWS; row += WARPS) {
        float sum = 0.0f;
        UNROLL for (u32 warp = 0; warp < WARPS; warp++) {
            sum += partials[warp][row][self.lane];
        }
        store_result<T>(p, share, out, share.first_row + row, share.first_output + self.lane, sum);
    }
}

#define MMA(T, ROWS)                                                                                                \
    KERNEL_WITHIN(MMA_THREADS, 1, quantized_mma_##T##_##ROWS, MmaParams) {                                          \
        const Share share = share_of(p.product, blockIdx.x, MMA_OUTPUTS, ROWS, weight0, weight1, weight2, weight3); \
        quantized_mma<T, ROWS / GROUP_ROWS>(THIS_THREAD, p.product, share, out, x);                                 \
    }

MMA(F16, 16) MMA(BF16, 16) MMA(F16, 32) MMA(BF16, 32)
