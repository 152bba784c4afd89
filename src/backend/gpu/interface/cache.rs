//! For the kernels that write and read a cache.

use super::Rotation;

super::interface! {
    const TOKENS_PER_THREAD: usize = 4;
    ---

    /// The start and strides of `[outer, heads, tokens, head_dim]`, in the kernel's units.
    struct HeadStrides {
        start: u64,
        outer: u64,
        head: u64,
        token: u64,
        element: u64,
    }

    struct CachePlace {
        page: u64,
        slot: u64,
    }

    /// The keys or the values.
    struct ScatterHalf {
        from: HeadStrides,
        to: HeadStrides,
        /// How many threads share a row.
        pieces: u64,
        /// These three matter only when converting. The format is that of the new rows.
        head_dim: u64,
        format: u32,
        scale: f32,
    }

    /// The two caches are often halves of one buffer, and a call with one cache binds it twice.
    struct ScatterParams for Portable scatter(
        k_cache: Aliased<char>, v_cache: Aliased<char>, k: Read<char>, v: Read<char>, table: Read<u32>
    ) {
        keys: ScatterHalf,
        values: ScatterHalf,
        key_blocks: u64,
        runs: u64,
        heads: u64,
        tokens: u64,
        /// The 32-bit word of the table at which the runs' places start.
        places_at: u64,
    }

    struct CacheLayer {
        keys: HeadStrides,
        to_values: u64,
        heads: u64,
        /// In a row.
        units: u64,
        /// Layers may differ in dtype and alignment, so each has its own.
        unit_bytes: u64,
    }

    struct SlotMove {
        to: CachePlace,
        from: CachePlace,
        swap: u64,
    }

    struct KeepAcceptedParams for Portable keep_accepted(memory: Aliased<char>, table: Read<u64>) {
        first_layer: u64,
        sequences: u64,
        blocks_per_sequence: u64,
        /// In words from the start of the table.
        ends_at: u64,
        moves_at: u64,
    }

    struct RotateAndAppendParams for PortableAndSm80 rotate_and_append(
        rotated: New<char>, cache: Aliased<char>, q: Read<char>, k: Read<char>, v: Read<char>,
        cos_table: Read<char>, sin_table: Read<char>, table: Read<u32>
    ) {
        rotation: Rotation,
        /// These three are in elements, with a token as the outer dimension.
        q: HeadStrides,
        k: HeadStrides,
        v: HeadStrides,
        cache_start: u64,
        page_stride: u64,
        key_scale: f32,
        value_scale: f32,
        tokens: u64,
        heads: u32,
        kv_heads: u32,
        page_size: u32,
        /// The 32-bit word of the table at which the tokens' places start.
        places_at: u32,
        q_format: u32,
        k_format: u32,
        v_format: u32,
        /// Whether keys or values have another dtype than the cache. If not, values keep their bits.
        converts: u32,
    }

    struct GatherParams for Portable gather(out: New<char>, layer: Read<char>, pages: Read<u32>) {
        layer_start: u64,
        page_stride: u64,
        heads: u64,
        page_size: u64,
        /// The tokens start at this slot of the first page.
        first_slot: u64,
        length: u64,
        /// The units in a head's row.
        units: u64,
        key_scale: f32,
        value_scale: f32,
    }
}
