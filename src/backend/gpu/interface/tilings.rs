//! How tensor-core attention divides its work, for each size of head. These were tuned on an H200.

use std::fmt::Write;

/// The arguments of `Tiling` in `cuda/sm80/attention/tiling.cuh`, which explains them, and what
/// follows from them for a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    row_warps: usize,
    key_warps: usize,
    row_tiles: usize,
    keys: usize,
    stages: usize,
    /// The number of blocks whose registers must fit a multiprocessor at once.
    pub(crate) resident_blocks: usize,
    /// A block's shared memory. The kernel asserts that its layout takes exactly this much.
    pub(crate) shared_bytes: usize,
}

impl Tiling {
    /// The number of query rows that one block takes.
    pub(crate) const fn rows(&self) -> usize {
        16 * self.row_tiles * self.row_warps
    }

    /// A tiling in which all four warps take the same 16 rows, and divide the keys among them.
    const fn narrow(stages: usize, resident_blocks: usize, shared_bytes: usize) -> Self {
        Self {
            row_warps: 1,
            key_warps: 4,
            row_tiles: 1,
            keys: 16,
            stages,
            resident_blocks,
            shared_bytes,
        }
    }

    /// A tiling in which the four warps divide the rows among them, and all read the same keys.
    const fn wide(row_tiles: usize, keys: usize, shared_bytes: usize) -> Self {
        Self {
            row_warps: 4,
            key_warps: 1,
            row_tiles,
            keys,
            stages: 2,
            resident_blocks: 2,
            shared_bytes,
        }
    }
}

/// The two tilings for one size of head.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadTilings {
    pub(crate) head_dim: usize,
    /// The tiling for decode and drafts.
    pub(crate) narrow: Tiling,
    /// The tiling for prefill.
    pub(crate) wide: Tiling,
}

const fn heads_of(head_dim: usize, narrow: Tiling, wide: Tiling) -> HeadTilings {
    HeadTilings { head_dim, narrow, wide }
}

/// The tilings for an f16 or bf16 cache.
pub(crate) const TILINGS: [HeadTilings; 5] = [
    heads_of(64, Tiling::narrow(2, 4, 35_072), Tiling::wide(2, 64, 51_200)),
    // Four of these narrow blocks were resident when they were timed. A bound of three would let
    // the compiler take more registers.
    heads_of(80, Tiling::narrow(2, 4, 48_128), Tiling::wide(2, 64, 69_632)),
    heads_of(96, Tiling::narrow(2, 3, 56_832), Tiling::wide(2, 64, 81_920)),
    heads_of(128, Tiling::narrow(2, 3, 69_888), Tiling::wide(2, 64, 100_352)),
    heads_of(256, Tiling::narrow(1, 2, 73_984), Tiling::wide(1, 32, 99_328)),
];

/// The tilings for an FP8 cache, whose tiles take half the bytes. These have not been timed.
pub(crate) const FP8_TILINGS: [HeadTilings; 3] = [
    heads_of(64, Tiling::narrow(3, 4, 33_280), Tiling::wide(2, 64, 40_960)),
    // Wide tiles of 64 keys would spill ten times as many registers.
    heads_of(128, Tiling::narrow(3, 3, 59_904), Tiling::wide(2, 32, 71_680)),
    heads_of(256, Tiling::narrow(2, 2, 78_336), Tiling::wide(1, 32, 69_632)),
];

pub(super) fn declarations() -> String {
    list("FOR_EACH_TILING", &TILINGS) + &list("FOR_EACH_FP8_TILING", &FP8_TILINGS)
}

/// Defines the C macro `name(X, T)`, which expands `X` once for each narrow and each wide tiling.
fn list(name: &str, tilings: &[HeadTilings]) -> String {
    let mut text = format!("#define {name}(X, T)");
    for &HeadTilings { head_dim, narrow, wide } in tilings {
        for (form, tiling) in [("narrow", narrow), ("wide", wide)] {
            let Tiling { row_warps, key_warps, row_tiles, keys, stages, .. } = tiling;
            let launch = format!("{}, {}", tiling.resident_blocks, tiling.shared_bytes);
            let division = format!("{row_warps}, {key_warps}, {row_tiles}, {keys}, {stages}");
            _ = write!(text, " X(T, {form}, {head_dim}, {launch}, {division})");
        }
    }
    text + "\n"
}
