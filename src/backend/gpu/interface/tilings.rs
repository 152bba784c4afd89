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
    /// The blocks whose registers fit a multiprocessor at once.
    pub(crate) resident_blocks: usize,
    /// The kernel asserts that this is what its layout takes.
    pub(crate) shared_bytes: usize,
}

impl Tiling {
    /// The query rows of a block.
    pub(crate) const fn rows(&self) -> usize {
        16 * self.row_tiles * self.row_warps
    }

    /// Four warps divide the keys of 16 rows.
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

    /// Four warps divide the rows, and share the keys.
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

#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadTilings {
    pub(crate) head_dim: usize,
    /// For decode and drafts.
    pub(crate) narrow: Tiling,
    /// For prefill.
    pub(crate) wide: Tiling,
}

const fn heads_of(head_dim: usize, narrow: Tiling, wide: Tiling) -> HeadTilings {
    HeadTilings { head_dim, narrow, wide }
}

pub(crate) const TILINGS: [HeadTilings; 5] = [
    heads_of(64, Tiling::narrow(2, 4, 35_072), Tiling::wide(2, 64, 51_200)),
    // Four of these were resident when they were timed. Asking for three lets the compiler take more registers.
    heads_of(80, Tiling::narrow(2, 4, 48_128), Tiling::wide(2, 64, 69_632)),
    heads_of(96, Tiling::narrow(2, 3, 56_832), Tiling::wide(2, 64, 81_920)),
    heads_of(128, Tiling::narrow(2, 3, 69_888), Tiling::wide(2, 64, 100_352)),
    heads_of(256, Tiling::narrow(1, 2, 73_984), Tiling::wide(1, 32, 99_328)),
];

/// The same for an FP8 cache, whose tiles are half as large. These have not been timed.
pub(crate) const FP8_TILINGS: [HeadTilings; 3] = [
    heads_of(64, Tiling::narrow(3, 4, 33_280), Tiling::wide(2, 64, 40_960)),
    // Wide tiles of 64 keys would spill ten times as many registers.
    heads_of(128, Tiling::narrow(3, 3, 59_904), Tiling::wide(2, 32, 71_680)),
    heads_of(256, Tiling::narrow(2, 2, 78_336), Tiling::wide(1, 32, 69_632)),
];

pub(super) fn declarations() -> String {
    list("FOR_EACH_TILING", &TILINGS) + &list("FOR_EACH_FP8_TILING", &FP8_TILINGS)
}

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
