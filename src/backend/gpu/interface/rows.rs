//! For every kernel, and for those from rows to rows.

super::interface! {
    const WARP: usize = 32;
    /// In a block.
    const MAX_THREADS: usize = 512;
    const MAX_WARPS: usize = MAX_THREADS / WARP;
    /// Leading dimensions of one launch, after those that can have merged.
    const MAX_AXES: usize = 4;
    /// The elements that a thread of an element-wise kernel takes.
    const PACK: usize = 8;
    const FORMAT_F32: u64 = 0;
    const FORMAT_F16: u64 = 1;
    const FORMAT_BF16: u64 = 2;
    ---

    /// Where a tensor's rows are, in elements. Axes come innermost first.
    struct RowStrides {
        start: u64,
        element: u64,
        axes: [u64; MAX_AXES],
    }

    /// The rows of an output, and of one or two inputs of its shape.
    struct RowsGeometry {
        count: u64,
        len: u64,
        /// The threads that share a row: a warp, or the block.
        team_size: u64,
        axis_sizes: [u64; MAX_AXES],
        out: RowStrides,
        x: RowStrides,
        other: RowStrides,
    }

    struct RmsNormParams for rms_norm with 4 buffers {
        rows: RowsGeometry,
        weight_start: u64,
        weight_stride: u64,
        /// From a row of the output to its sum, if the other input is added first.
        to_sum: u64,
        eps: f32,
        unused: u32,
    }

    struct CausalSoftmaxParams for causal_softmax with 2 buffers {
        rows: RowsGeometry,
        rows_per_matrix: u64,
    }

    struct GatedParams for gated with 3 buffers {
        rows: RowsGeometry,
        /// The sigmoid of `x` is `1 / (1 + 2^(x * (linear + cubic * x²)))`.
        linear: f32,
        cubic: f32,
    }

    struct RopeParams for rope with 5 buffers {
        rows: RowsGeometry,
        heads: u64,
        /// In a row: those that turn. The tables have as many columns, without gaps.
        pairs: u64,
        /// The threads that share a row.
        pieces: u64,
        interleaved: u64,
        cos_start: u64,
        sin_start: u64,
        /// In 32-bit words from the start of the table.
        positions_at: u64,
    }
}
