//! The cards that the stand-in presents, one for each device ordinal.

#[derive(Debug)]
pub struct Card {
    /// The compute capability, as in `sm_86`.
    pub capability: u32,
    pub multiprocessors: u32,
    /// The most shared memory that a block can have, once its function has opted in.
    pub max_shared_bytes: usize,
}

/// What a block can have on any card, unless its function opts in to more.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;

/// An A100, a T4, an A10, an L4 and an H100.
pub static CARDS: [Card; 5] = [
    Card { capability: 80, multiprocessors: 108, max_shared_bytes: 163 << 10 },
    Card { capability: 75, multiprocessors: 40, max_shared_bytes: 64 << 10 },
    Card { capability: 86, multiprocessors: 72, max_shared_bytes: 99 << 10 },
    Card { capability: 89, multiprocessors: 58, max_shared_bytes: 99 << 10 },
    Card { capability: 90, multiprocessors: 132, max_shared_bytes: 227 << 10 },
];
