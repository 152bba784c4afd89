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
    /// The most elements of its row that a thread of a team keeps in registers.
    const HELD: usize = 32;
    const FORMAT_F32: u64 = 0;
    const FORMAT_F16: u64 = 1;
    const FORMAT_BF16: u64 = 2;
    const FORMATS: usize = 3;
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

    /// Where evenly spaced rows with a stride of 1 are, in elements.
    struct DenseStrides {
        start: u64,
        row: u64,
    }

    /// [`RowsGeometry`] for rows that start at multiples of 16 bytes, and are as long as one.
    struct DenseGeometry {
        out: DenseStrides,
        x: DenseStrides,
        other: DenseStrides,
        count: u32,
        len: u32,
        team_size: u32,
        unused: u32,
    }

    struct RmsNormParams for Portable rms_norm(
        out: Aliased<char>, x: Read<char>, residual: Read<char>, weight: Read<char>
    ) {
        rows: RowsGeometry,
        weight_start: u64,
        weight_stride: u64,
        /// From a row of the output to its sum, if the other input is added first.
        to_sum: u64,
        eps: f32,
        unused: u32,
    }

    struct DenseRmsNormParams for PortableAndSm80 dense_rms_norm(
        out: Aliased<char>, x: Read<char>, residual: Read<char>, weight: Read<char>
    ) {
        rows: DenseGeometry,
        weight_start: u64,
        to_sum: u64,
        eps: f32,
        unused: u32,
    }

    struct CausalSoftmaxParams for Portable causal_softmax(out: Aliased<char>, x: Read<char>) {
        rows: RowsGeometry,
        rows_per_matrix: u64,
    }

    struct DenseCausalSoftmaxParams for PortableAndSm80 dense_causal_softmax(
        out: Aliased<char>, x: Read<char>
    ) {
        rows: DenseGeometry,
        rows_per_matrix: u32,
        unused: u32,
    }

    /// The sigmoid of `x` is `1 / (1 + 2^(x * (linear + cubic * x²)))`.
    struct Sigmoid {
        linear: f32,
        cubic: f32,
    }

    struct GatedParams for Portable gated(out: New<char>, gate: Read<char>, up: Read<char>) {
        rows: RowsGeometry,
        sigmoid: Sigmoid,
    }

    struct DenseGatedParams for PortableAndSm80 dense_gated(
        out: New<char>, gate: Read<char>, up: Read<char>
    ) {
        rows: DenseGeometry,
        sigmoid: Sigmoid,
    }

    struct Rotation {
        head_dim: u64,
        /// The pairs of a row that turn. The tables have as many columns, without gaps.
        pairs: u64,
        /// The threads that share a row.
        pieces: u64,
        interleaved: u64,
        cos_start: u64,
        sin_start: u64,
        /// The 32-bit word of the table at which the tokens' positions start.
        positions_at: u64,
    }

    struct RopeParams for Portable rope(
        out: New<char>, x: Read<char>, cos_table: Read<char>, sin_table: Read<char>, table: Read<u32>
    ) {
        rows: RowsGeometry,
        rotation: Rotation,
        heads: u64,
    }
}
