//! The constants and structs that the host and the kernels share, and the C header made from them.
//!
//! `build.rs` includes this file too, so it imports nothing from the crate.

use std::fmt::Write;

/// Memory that a kernel reads as the C struct of the same name.
///
/// # Safety
/// The type has no padding, and its size is a multiple of 8.
pub(crate) unsafe trait Shared: Copy {
    fn words(&self) -> impl Iterator<Item = u64> {
        let first = std::ptr::from_ref(self).cast::<u64>();
        // SAFETY: the value is this many whole words, and every byte is initialised. The iterator
        // borrows it.
        (0..size_of::<Self>() / 8).map(move |i| unsafe { first.add(i).read_unaligned() })
    }
}

// SAFETY: one whole word.
unsafe impl Shared for u64 {}

/// The first argument of every kernel of one operator. Only pointers follow it.
pub(crate) trait Params: Shared {
    /// The operator: the name of its source files, and the start of its kernels' names.
    const MODULE: &'static str;
    const BUFFERS: usize;
}

/// `type name;` or `type name[length];`, from a Rust type.
fn field(name: &str, rust_type: &str) -> String {
    let (element, length) = match rust_type.trim_matches(['[', ']']).split_once(';') {
        Some((element, length)) => (element.trim(), format!("[{}]", length.trim())),
        None => (rust_type, String::new()),
    };
    format!("    {} {name}{length};\n", if element == "f32" { "float" } else { element })
}

macro_rules! interface {
    (
        $($(#[$constant_doc:meta])* const $constant:ident: $constant_type:ident = $value:expr;)*
        ---
        $(
            $(#[$doc:meta])*
            struct $name:ident $(for $module:ident with $buffers:literal buffers)? {
                $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
            }
        )*
    ) => {
        $($(#[$constant_doc])* pub(crate) const $constant: $constant_type = $value;)*
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default)]
            #[repr(C)]
            pub(crate) struct $name {
                $($(#[$field_doc])* pub(crate) $field: $type,)*
            }
            const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())*);
            const _: () = assert!(size_of::<$name>().is_multiple_of(8));
            // SAFETY: asserted just above.
            unsafe impl Shared for $name {}
            $(impl Params for $name {
                const MODULE: &'static str = stringify!($module);
                const BUFFERS: usize = $buffers;
            })?
        )*

        /// The same in C. Neither side has padding, so equal sizes mean equal offsets.
        #[allow(dead_code, reason = "for CUDA, only build.rs calls it")]
        pub(crate) fn header() -> String {
            let mut text = String::new();
            $(
                let suffix = if stringify!($constant_type) == "f32" { "f" } else { "" };
                _ = writeln!(text, "#define {} ({:?}{suffix})", stringify!($constant), $constant);
            )*
            $(
                let name = stringify!($name);
                _ = writeln!(text, "struct {name} {{");
                $(_ = writeln!(text, "    enum {{ BUFFERS = {} }};", $buffers);)?
                $(text += &field(stringify!($field), stringify!($type));)*
                let size = size_of::<$name>();
                _ = writeln!(text, "}};\nstatic_assert(sizeof({name}) == {size}, \"the host's size\");");
            )*
            text
        }
    };
}

interface! {
    const WARP: usize = 32;
    /// In a block.
    const MAX_THREADS: usize = 512;
    const MAX_WARPS: usize = MAX_THREADS / WARP;
    /// Leading dimensions of one launch, after those that can have merged.
    const MAX_AXES: usize = 4;

    const TOKENS_PER_THREAD: usize = 4;
    const CONVERTED_PACK: usize = 8;
    const FORMAT_F32: u64 = 0;
    const FORMAT_F16: u64 = 1;
    const FORMAT_BF16: u64 = 2;

    const LANE_LOGITS: usize = 8;
    const TILE: usize = WARP * LANE_LOGITS;
    const METHOD_GREEDY: u32 = 0;
    const METHOD_BY_INDEX: u32 = 1;
    const METHOD_CLIPPED: u32 = 2;
    const METHOD_NUCLEUS: u32 = 3;
    // The sampler's plan asserts that these are the CPU's.
    const LOWEST_LEVEL: f32 = -42.0;
    const BIASED_ROUNDER: f32 = 12_583_039.0;
    const EXP2_C5: f32 = 0.001_326_472_7;
    const EXP2_C4: f32 = 0.009_671_513;
    const EXP2_C3: f32 = 0.055_507_336;
    const EXP2_C2: f32 = 0.240_222_42;
    #[expect(clippy::approx_constant, reason = "the fit moves it away from ln 2")]
    const EXP2_C1: f32 = 0.693_147;
    ---

    /// The rows of an input and of an output, in elements. Axes come innermost first.
    struct RowsGeometry {
        count: u64,
        len: u64,
        /// The threads that share a row: a warp, or the block.
        team_size: u64,
        x_start: u64,
        x_stride: u64,
        out_start: u64,
        out_stride: u64,
        axis_sizes: [u64; MAX_AXES],
        x_axis_strides: [u64; MAX_AXES],
        out_axis_strides: [u64; MAX_AXES],
    }

    struct RmsNormParams for rms_norm with 3 buffers {
        rows: RowsGeometry,
        weight_start: u64,
        weight_stride: u64,
        eps: f32,
        unused: u32,
    }

    struct CausalSoftmaxParams for causal_softmax with 2 buffers {
        rows: RowsGeometry,
        rows_per_matrix: u64,
    }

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
        /// These two matter only when converting. The format is that of the new rows.
        head_dim: u64,
        format: u64,
    }

    struct ScatterParams for scatter with 5 buffers {
        keys: ScatterHalf,
        values: ScatterHalf,
        key_blocks: u64,
        runs: u64,
        heads: u64,
        tokens: u64,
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

    struct KeepAcceptedParams for keep_accepted with 2 buffers {
        first_layer: u64,
        sequences: u64,
        blocks_per_sequence: u64,
        /// In words from the start of the table.
        ends_at: u64,
        moves_at: u64,
    }

    struct RowSelection {
        /// These two are in units of 2⁻³². A `top_p` of 0 is off.
        uniform: u64,
        top_p: u64,
        prescale: f32,
        scale: f32,
        min_level: f32,
        /// 0 is off.
        top_k: u32,
        method: u32,
        needs_masses: u32,
        /// 0 at first, and raised by the first kernel.
        max_order: u32,
        unused: u32,
    }

    struct TileSummary {
        mass: u64,
        /// Of the tokens that min-p keeps.
        likely_mass: u64,
        max_order: u32,
        unused: u32,
    }

    struct RandomSampleParams for random_sample with 4 buffers {
        rows: u64,
        vocabulary: u64,
        /// In a row.
        tiles: u64,
        start: u64,
        row_stride: u64,
        stride: u64,
    }
}
