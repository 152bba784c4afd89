//! Which blocks are spread over threads, split by split, and how many of them at once.

/// A block is spread if it is more than this share of one thread's work.
const SHARES_PER_THREAD: usize = 8;
/// The room for the sums of splits that wait to be merged, in floats.
const PARTIALS_PER_THREAD: usize = 1 << 18;
const MIN_PARTIALS: usize = 1 << 21;

#[derive(Clone, Copy)]
pub(super) struct Cost {
    pub(super) work: usize,
    /// The floats that the block needs if it is spread, or `None` if it has only one split.
    pub(super) partials: Option<usize>,
}

/// Blocks that run side by side, by their indices.
#[derive(Default)]
pub(super) struct Wave {
    pub(super) whole: Vec<usize>,
    pub(super) spread: Vec<usize>,
    /// All that the spread blocks need. It passes the room only if one of them does alone.
    pub(super) partials: usize,
}

/// Puts each block into one wave.
pub(super) fn waves(costs: &[Cost], threads: usize) -> Vec<Wave> {
    let room = MIN_PARTIALS.max(threads * PARTIALS_PER_THREAD);
    let work_per_thread =
        costs.iter().map(|cost| cost.work).fold(0, usize::saturating_add) / threads;
    let if_spread = |cost: &Cost, shares: usize| {
        cost.partials.filter(|_| threads > 1 && cost.work > work_per_thread / shares)
    };
    let wanted = costs.iter().filter_map(|cost| if_spread(cost, SHARES_PER_THREAD));
    // Each further wave makes the threads wait for a merge, which only the longest blocks repay.
    let shares = if wanted.fold(0, usize::saturating_add) <= room { SHARES_PER_THREAD } else { 2 };

    let (mut waves, mut wave, mut whole) = (Vec::new(), Wave::default(), Vec::new());
    for (index, cost) in costs.iter().enumerate() {
        let Some(partials) = if_spread(cost, shares) else {
            whole.push(index);
            continue;
        };
        if !wave.spread.is_empty() && wave.partials + partials > room {
            waves.push(std::mem::take(&mut wave));
        }
        wave.spread.push(index);
        wave.partials += partials;
    }
    waves.push(wave);
    waves[0].whole = whole;
    waves
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of whole and of spread blocks in each wave.
    fn plan(blocks: usize, partials: usize, threads: usize) -> Vec<[usize; 2]> {
        let waves = waves(&vec![Cost { work: 1 << 30, partials: Some(partials) }; blocks], threads);
        let mut indices: Vec<_> =
            waves.iter().flat_map(|wave| wave.whole.iter().chain(&wave.spread)).collect();
        indices.sort_unstable();
        assert!(indices.into_iter().copied().eq(0..blocks));
        assert!(waves.iter().all(|wave| wave.partials == wave.spread.len() * partials));
        waves.iter().map(|wave| [wave.whole.len(), wave.spread.len()]).collect()
    }

    #[test]
    fn blocks_are_spread_as_far_as_there_is_room() {
        // Eight key heads of 128 with four query heads each, after 131,072 tokens.
        let partials = |tokens: usize| 257 * 4 * tokens * 144;
        assert_eq!(plan(8, partials(1), 1), [[8, 0]]);
        assert_eq!(plan(8, partials(1), 32), [[0, 8]]);
        assert_eq!(plan(8, partials(12), 32), [[0, 4], [0, 4]]);
        assert_eq!(plan(176, partials(12), 32), [[176, 0]]);
        assert_eq!(plan(2, 10 * partials(12), 4), [[0, 1], [0, 1]]);
    }
}
