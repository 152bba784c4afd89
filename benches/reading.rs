//! The limit of anything that must read its data once.

use std::hint::black_box;

use candle_core::utils::barrier_pool;

/// Reads `words` on candle's threads. Each follows several streams, which keeps more loads in flight.
pub fn read_once(words: &[u64]) {
    const STREAMS: usize = 4;
    let (lines, _) = words.as_chunks::<8>();
    let per_stream = lines.len() / (STREAMS * (barrier_pool().n_workers() + 1));
    barrier_pool().execute(|thread| {
        let streams: [_; STREAMS] =
            std::array::from_fn(|at| &lines[(thread * STREAMS + at) * per_stream..][..per_stream]);
        // Memory delivers whole lines, so one word of each is enough.
        black_box(
            (0..per_stream)
                .fold(0, |all, line| streams.iter().fold(all, |all, stream| all ^ stream[line][0])),
        );
    });
}
