//! The parameters of the kernels that read quantized weights. `kernels/quantized_tiles.h` draws the
//! layout that they describe.

/// The ways in which codes are stored: the bits of the low plane, those of the high plane, and
/// whether a code is an index into levels. The products' loops are compiled once for each.
pub(crate) const CODE_LAYOUTS: [(u32, u32, bool); 8] = [
    (4, 0, false),
    (4, 1, false),
    (4, 2, false),
    (4, 4, false),
    (2, 0, false),
    (2, 1, false),
    (4, 0, true),
    (2, 1, true),
];

/// Returns the C macro that lists [`CODE_LAYOUTS`].
pub(super) fn code_layouts() -> String {
    let list = CODE_LAYOUTS.map(|(low, high, levels)| format!(" X({low}, {high}, {levels})"));
    format!("#define FOR_EACH_CODE_LAYOUT(X){}\n", list.concat())
}

super::interface! {
    /// The number of outputs, that is, rows of the weight, in one tile.
    const TILE_OUTPUTS: usize = 4;
    /// The number of inputs in a block of a weight.
    const BLOCK_INPUTS: usize = 32;
    /// The number of adjacent inputs that a thread unpacks at once.
    const OCTET: usize = 8;
    /// The maximum number of fused weights in one launch.
    const FUSED_WEIGHTS: usize = 4;
    /// The maximum number of threads in a block of the matrix-vector product.
    const MATVEC_THREADS: usize = 128;
    /// The number of threads in a block of the tensor-core product.
    const MMA_THREADS: usize = 256;
    /// The number of outputs that such a block computes.
    const MMA_OUTPUTS: usize = 32;
    /// The types of a super-block's scale. Each is its size in bytes.
    const SCALE_E8M0: u32 = 1;
    const SCALE_F16: u32 = 2;
    const SCALE_F32: u32 = 4;
    /// A block's first factor is its `sub_scale`, and the second its `sub_min`.
    const FACTORS_OF_BLOCK: u32 = 0;
    /// Each factor is the `sub_scale` of one half of the block.
    const FACTORS_OF_HALVES: u32 = 1;
    /// Each factor has the `sub_scale` of one half in its low nibble, and the `sub_min` above it.
    const FACTORS_IN_NIBBLES: u32 = 2;
    ---

    /// One weight in tiles. A field that ends in `_at` is an offset in bytes within a tile, and is
    /// zero if the tiles lack that part.
    struct TiledWeight {
        /// The 16 bytes that codes stand for, if `has_levels` is 1.
        levels: [u32; 4],
        has_levels: u32,
        low_bits: u32,
        high_bits: u32,
        zero_point: f32,
        scale_factor: f32,
        scale_type: u32,
        /// The base-2 logarithm of the number of blocks in a super-block.
        super_block_shift: u32,
        /// One of the constants that start with `FACTORS_`.
        factors: u32,
        scales_at: u32,
        mins_at: u32,
        factors_at: [u32; 2],
        bias_at: u32,
        tile_bytes: u32,
        outputs: u32,
        /// The number of blocks in a row.
        blocks: u32,
    }

    /// The operands of `x Wᵀ + b`, for up to [`FUSED_WEIGHTS`] weights whose results lie side by side.
    struct QuantizedProduct {
        weights: [TiledWeight; FUSED_WEIGHTS],
        /// The column of the result at which each weight's outputs start.
        first_columns: [u32; FUSED_WEIGHTS],
        /// The first thread block of each weight. It is past the grid for those that are absent.
        first_blocks: [u32; FUSED_WEIGHTS],
        /// The offset of `x`, in elements. Its rows are contiguous, and aligned to 16 bytes.
        x_start: u64,
        rows: u32,
        /// The length of a row of the result.
        columns: u32,
    }

    struct MatvecParams for Portable quantized_matvec(QuantizedProductBuffers) {
        product: QuantizedProduct,
    }

    struct MmaParams for Sm80 quantized_mma(QuantizedProductBuffers) {
        product: QuantizedProduct,
    }

    struct DequantizeParams for Portable dequantize(DequantizeBuffers) {
        weight: TiledWeight,
        /// The number of rows in the result.
        rows: u64,
        /// The offset of the first ID for an embedding, and the first tile for a slab.
        start: u64,
        /// The format of the result.
        format: u64,
    }

    struct FloatEmbeddingParams for Portable float_embedding(DequantizeBuffers) {
        weight_start: u64,
        weight_format: u64,
        outputs: u64,
        inputs: u64,
        /// The number of IDs.
        rows: u64,
        ids_start: u64,
        /// The format of the result.
        format: u64,
    }

    struct JoinSlabParams for Portable join_slab(JoinSlabBuffers) {
        weight: TiledWeight,
        /// The first of the weight's rows in the slab.
        first_output: u64,
        /// The number of the weight's rows in the slab.
        outputs: u64,
        /// The column of the result at which the slab's product goes.
        first_column: u64,
        rows: u64,
        /// The length of a row of the result.
        columns: u64,
    }
}

super::declare_buffers! {
    /// A launch with fewer weights gives its last one again.
    struct QuantizedProductBuffers {
        out: New<char>,
        x: Read<char>,
        weight0: Read<char>,
        weight1: Read<char>,
        weight2: Read<char>,
        weight3: Read<char>,
    }

    /// A slab has no IDs, and gives the weight in their place.
    struct DequantizeBuffers {
        out: New<char>,
        weight: Read<char>,
        ids: Read<u32>,
    }

    struct JoinSlabBuffers {
        out: New<char>,
        product: Read<char>,
        weight: Read<char>,
    }
}
