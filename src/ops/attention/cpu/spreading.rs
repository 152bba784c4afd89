//! Decides which blocks are spread over threads, with a task for each split.
//!
//! The partial sums of a spread block wait in memory until they are merged. To bound that memory,
//! spread blocks are put into *waves*, which run one after another and reuse it.

/// A block is spread if its work is more than one thread's work divided by this number.
const SPREAD_DIVISOR: usize = 8;
/// The room that each thread adds for partial sums that wait to be merged, in floats.
const PARTIALS_PER_THREAD: usize = 1 << 18;
/// The least room for partial sums, in floats, however few threads there are.
const MIN_PARTIALS: usize = 1 << 21;

/// What one block costs in time and in memory.
#[derive(Clone, Copy)]
pub(super) struct Cost {
    pub(super) work: usize,
    /// The floats of partial sums that the block needs if it is spread, or `None` if it has only
    /// one split.
    pub(super) partials: Option<usize>,
}

/// The indices of the blocks that run in parallel.
#[derive(Default)]
pub(super) struct Wave {
    /// The blocks that are one task each.
    pub(super) whole: Vec<usize>,
    /// The blocks that have a task for each split.
    pub(super) spread: Vec<usize>,
    /// The floats of partial sums that the spread blocks need together. This exceeds the room only
    /// if a single block does.
    pub(super) partials: usize,
}

/// Puts each block into exactly one wave. All blocks that are not spread go into the first.
pub(super) fn waves(costs: &[Cost], threads: usize) -> Vec<Wave> {
    let room = MIN_PARTIALS.max(threads * PARTIALS_PER_THREAD);
    let work_per_thread =
        costs.iter().map(|cost| cost.work).fold(0, usize::saturating_add) / threads;
    let partials_if_spread = |cost: &Cost, divisor: usize| {
        cost.partials.filter(|_| threads > 1 && cost.work > work_per_thread / divisor)
    };
    let wanted = costs.iter().filter_map(|cost| partials_if_spread(cost, SPREAD_DIVISOR));
    // Each further wave makes the threads wait for a merge, which only the longest blocks repay. So
    // if one wave cannot hold all candidates, a block must exceed half a thread's work to be
    // spread.
    let divisor = if wanted.fold(0, usize::saturating_add) <= room { SPREAD_DIVISOR } else { 2 };

    let mut waves = Vec::new();
    let mut wave = Wave::default();
    let mut whole = Vec::new();
    for (index, cost) in costs.iter().enumerate() {
        let Some(partials) = partials_if_spread(cost, divisor) else {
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
        // The sizes are those of eight key heads of 128 elements, with four query heads each, after
        // 131,072 tokens.
        let partials = |tokens: usize| 257 * 4 * tokens * 144;
        assert_eq!(plan(8, partials(1), 1), [[8, 0]]);
        assert_eq!(plan(8, partials(1), 32), [[0, 8]]);
        assert_eq!(plan(8, partials(12), 32), [[0, 4], [0, 4]]);
        assert_eq!(plan(176, partials(12), 32), [[176, 0]]);
        assert_eq!(plan(2, 10 * partials(12), 4), [[0, 1], [0, 1]]);
    }
}
