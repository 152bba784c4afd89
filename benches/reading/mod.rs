//! The limit of anything that must read its data once, and the conditions that all contenders share.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::utils::barrier_pool;
use candle_decode::InstructionSet;

type Line = [u64; 8];

/// Threads take the data in pieces of up to this many lines, so that a slow one holds up little.
const PIECE_LINES: usize = 16 << 10;

/// Reads `words` on candle's threads. Each follows several streams and on x86-64 fetches ahead in them,
/// which keeps the most loads in flight.
pub fn read_once(words: &[u64]) {
    read_in_streams::<8, 8>(words);
}

/// [`read_once`] in another pattern. Zen 5 reads a tenth faster with four streams and a lead of 16.
pub fn read_in_streams<const STREAMS: usize, const LEAD_LINES: usize>(words: &[u64]) {
    let ((lines, _), taken) = (words.as_chunks(), AtomicUsize::new(0));
    let piece_lines = lines.len().div_ceil(barrier_pool().n_workers() + 1).clamp(1, PIECE_LINES);
    barrier_pool().execute(|_| {
        while let Some(piece) = lines.chunks(piece_lines).nth(taken.fetch_add(1, Ordering::Relaxed))
        {
            black_box(read_piece::<STREAMS, LEAD_LINES>(piece));
        }
    });
}

/// Memory delivers whole lines, so one word of each is enough.
fn read_piece<const STREAMS: usize, const LEAD_LINES: usize>(lines: &[Line]) -> u64 {
    // An odd length keeps the streams out of each other's cache sets.
    let length = lines.len().div_ceil(STREAMS) | 1;
    let mut all = 0;
    for at in 0..length {
        for line in (0..STREAMS).filter_map(|stream| lines.get(stream * length + at)) {
            fetch(std::ptr::from_ref(line).wrapping_add(LEAD_LINES));
            all ^= line[0];
        }
    }
    all
}

fn fetch(_line: *const Line) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it accepts any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
    }
}

/// The set that `BENCH_SET` names, or else the processor's widest.
pub fn chosen_instruction_set() -> InstructionSet {
    let Ok(name) = std::env::var("BENCH_SET") else { return InstructionSet::active() };
    let named =
        InstructionSet::available().find(|set| format!("{set:?}").eq_ignore_ascii_case(&name));
    named.expect("BENCH_SET names an instruction set that this processor has")
}

/// Peers and limits get as many threads as candle's pool has, which ignores the cores that the process
/// may use. The crate's pool has as many, unless those cores are fewer.
pub fn assert_equal_threads() {
    let is_set = ["CANDLE_NUM_THREADS", "RAYON_NUM_THREADS"].map(std::env::var_os) != [None, None];
    let allowed = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
    assert!(
        is_set || candle_core::utils::get_num_threads() <= allowed,
        "this process may use {allowed} cores: set RAYON_NUM_THREADS, so that all get equal threads"
    );
}
