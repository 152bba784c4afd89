// Radix select with weights: top-k and top-p without sorting. One block takes one row, and finds the
// shortest prefix of its ranking (best token first) that reaches a goal. For top-k the goal is a
// count of tokens. For top-p, and for the draw itself, it is a *mass*, which is a sum of weights.
//
// The key is a token's *rank*, an integer made of its logit and its index. Its *weight* is its
// unnormalised probability in fixed point. weights.h defines both.
//
//   `end_of_head`      The block guesses from the tiles' maxima how far the answer can lie. For a
//                      model's logits, that leaves few more tokens than were asked for.
//   `build_histogram`  Each warp reads some tiles, and adds their tokens to a histogram of a range
//                      of ranks, with one bin per thread. It skips each tile whose best token ranks
//                      after the range.
//   `find_window`      A prefix sum over the bins finds the bin that reaches the goal. That bin is
//                      the next range, until a range has at most one token per thread.
//   `rank_gathered`    Each thread then takes one token, and adds up those that rank before it.
//                      These sums are a `Window`.
//   `find_rank`        The thread whose sums straddle the goal broadcasts its token. A later goal in
//                      the same window costs only this step.
//
// All threads of the block call each function that takes the `SharedStorage`, with the same
// arguments except for those whose names start with `own`. Only `add_tile_to_histogram` is called by
// single warps.

// This stands for no thread or no token. As a count, it is a goal that is never reached.
#define NOT_FOUND 0xffffffffu
// The bits of a rank that hold its token.
#define TOKEN_MASK 0xffffffu

// The size of a set of tokens: their number, and the sum of their weights.
struct Size {
    u32 count;
    u64 mass;
};

INLINE Size plus(Size a, Size b) { return Size{a.count + b.count, a.mass + b.mass}; }
INLINE Size minus(Size a, Size b) { return Size{a.count - b.count, a.mass - b.mass}; }

// Whether `size` is at least `goal`. A goal sets either its count or its mass, and the other is 0.
INLINE bool reaches(Size size, Size goal) { return size.count >= goal.count && size.mass >= goal.mass; }

// A block's shared memory.
struct SharedStorage {
    // The ranks and weights of the tokens that `build_histogram` has gathered.
    u64 ranks[MAX_THREADS];
    u64 weights[MAX_THREADS];
    u64 warp_masses[MAX_WARPS];
    u64 answer_mass;
    u32 warp_counts[MAX_WARPS];
    u32 answer_count;
    u32 answer;
    // The number of tokens that it has found, which may be more than it has room for.
    SharedAtomic gathered;
    // The histogram has one bin per thread. Metal cannot add 64 bits atomically, so each bin's mass
    // is kept as two 32-bit halves.
    SharedAtomic bin_counts[MAX_THREADS];
    SharedAtomic bin_lows[MAX_THREADS];
    SharedAtomic bin_highs[MAX_THREADS];
};

struct Answer {
    u32 value;
    Size size;
};

// Broadcasts the answer of the one thread for which `own_is_answer` holds. If there is none, all
// threads get `NOT_FOUND` and the size `otherwise`.
INLINE Answer block_broadcast(Thread self, bool own_is_answer, Answer own, Size otherwise, SHARED SharedStorage &smem) {
    syncthreads();
    if (self.index == 0) {
        smem.answer = NOT_FOUND, smem.answer_count = otherwise.count, smem.answer_mass = otherwise.mass;
    }
    syncthreads();
    if (own_is_answer) {
        smem.answer = own.value, smem.answer_count = own.size.count, smem.answer_mass = own.size.mass;
    }
    syncthreads();
    return Answer{smem.answer, Size{smem.answer_count, smem.answer_mass}};
}

// A block scan: takes a prefix sum of the threads' sizes, starting from `before`. Returns the thread at which the
// sum reaches `goal`, and the sum before that thread. If the goal is not reached, it returns
// `NOT_FOUND` and the whole sum.
INLINE Answer block_scan_until(Thread self, Size before, Size own, Size goal, SHARED SharedStorage &smem) {
    Size through = own;
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 low = shfl_up(u32(through.mass), distance);
        const u32 high = shfl_up(u32(through.mass >> 32), distance);
        const Size below = {shfl_up(through.count, distance), u64(high) << 32 | low};
        through = self.lane >= distance ? plus(through, below) : through;
    }
    if (self.lane == WARP - 1) {
        smem.warp_counts[self.warp] = through.count, smem.warp_masses[self.warp] = through.mass;
    }
    syncthreads();
    Size total = before;
    for (u32 warp = 0; warp < self.count / WARP; warp++) {
        through = warp == self.warp ? plus(through, total) : through;
        total = plus(total, Size{smem.warp_counts[warp], smem.warp_masses[warp]});
    }
    const Size preceding = minus(through, own);
    const bool found = reaches(through, goal) && !reaches(preceding, goal);
    return block_broadcast(self, found, Answer{self.index, preceding}, total, smem);
}

// A row of logits, with the order of each tile's maximum.
struct Logits {
    GLOBAL const char *buffer;
    GLOBAL const TileSummary *tiles;
    Row row;
    u32 tile_count;
    u32 max_order;
    LogitScaler scaler;
};

// Chooses the end of the ranking's *head*, the first range to search.
//
// Each thread takes the maximum of its own tiles. The result is the last rank that ties with the
// `wanted`-th best of those maxima, so at least `wanted` tokens rank that high. A goal of mass does
// not say how many tokens it needs, so a `wanted` of 0 guesses the median. If there are too few
// maxima, or the row has at most one token per thread, the head is the whole ranking.
INLINE u64 end_of_head(Thread self, Logits logits, u32 wanted, SHARED SharedStorage &smem) {
    const u32 groups = logits.tile_count < self.count ? logits.tile_count : self.count;
    wanted = wanted == 0 ? (groups + 1) / 2 : wanted;
    if (wanted > groups || logits.row.len <= self.count) {
        return LAST_RANK;
    }
    u32 order = 0;
    for (u32 tile = self.index; tile < logits.tile_count; tile += self.count) {
        order = logits.tiles[tile].max_order > order ? logits.tiles[tile].max_order : order;
    }
    // The thread's index takes the place of a token, to break ties between equal maxima.
    const u64 own = rank_of(order, self.index);
    smem.ranks[self.index] = own;
    syncthreads();
    u32 place = 0;
    for (u32 other = 0; other < groups && self.index < groups; other++) {
        place += smem.ranks[other] <= own ? 1 : 0;
    }
    const Size none = {0, 0};
    return rank_of(block_broadcast(self, place == wanted, Answer{order, none}, none, smem).value, TOKEN_MASK);
}

// The ranks from `first` to `last`, inclusive.
struct Range {
    u64 first;
    u64 last;
    // A rank's bin is `(rank - first) >> shift`.
    u32 shift;
};

INLINE Range make_range(Thread self, u64 first, u64 last) {
    u32 shift = 0;
    while ((last - first) >> shift >= self.count) {
        shift++;
    }
    return Range{first, last, shift};
}

// One warp adds a tile's tokens to the histogram.
template <typename T>
INLINE void add_tile_to_histogram(Thread self, Logits logits, u32 tile, Range range, SHARED SharedStorage &smem) {
    const u32 at = tile * TILE_LOGITS + self.lane * LANE_LOGITS;
    const Pack<LANE_LOGITS> pack = load_pack<T, LANE_LOGITS>(logits.buffer, logits.row, at, -INF);
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
        const u64 rank = rank_of(order_of(pack.values[i]), at + i);
        const float level = level_of(logits.scaler, pack.values[i]);
        if (rank >= range.first && rank <= range.last && level >= LOWEST_LEVEL) {
            const u64 weight = weight_of(level);
            const u32 bin = u32((rank - range.first) >> range.shift);
            const u32 low = u32(weight);
            const u32 carry = shared_atomic_add(smem.bin_lows[bin], low) + low < low ? 1 : 0;
            shared_atomic_add(smem.bin_highs[bin], u32(weight >> 32) + carry);
            shared_atomic_add(smem.bin_counts[bin], 1);
            const u32 arrival = shared_atomic_add(smem.gathered, 1);
            if (arrival < self.count) {
                smem.ranks[arrival] = rank, smem.weights[arrival] = weight;
            }
        }
    }
}

// Builds the histogram of the tokens in `range` that can have weight, and returns their number. It
// also gathers their ranks and weights in the order of arrival, up to one token per thread.
template <typename T> INLINE u32 build_histogram(Thread self, Logits logits, Range range, SHARED SharedStorage &smem) {
    syncthreads();
    shared_atomic_store(smem.bin_counts[self.index], 0);
    shared_atomic_store(smem.bin_lows[self.index], 0);
    shared_atomic_store(smem.bin_highs[self.index], 0);
    if (self.index == 0) {
        shared_atomic_store(smem.gathered, 0);
    }
    syncthreads();
    // Neighbouring tiles go to different warps, because a vocabulary's likely tokens lie close together.
    const u32 warps = self.count / WARP;
    for (u32 first = self.warp; first < logits.tile_count; first += self.count) {
        const u32 tile = first + self.lane * warps;
        const u32 order = tile < logits.tile_count ? logits.tiles[tile].max_order : NEGATIVE_INFINITY_ORDER;
        const bool matters = rank_of(order, 0) <= range.last && level_of(logits.scaler, logit_of(order)) >= LOWEST_LEVEL;
        for (u32 lanes = ballot(self, matters); lanes != 0; lanes &= lanes - 1) {
            add_tile_to_histogram<T>(self, logits, first + ctz(lanes) * warps, range, smem);
        }
    }
    syncthreads();
    return shared_atomic_load(smem.gathered);
}

// Consecutive tokens of the ranking, at most one per thread.
struct Window {
    // The sizes of the ranking's prefixes that end where the window starts, and where it ends.
    Size before;
    Size end;
    u32 own_token;
    // The size of all tokens that rank before this thread's token, without and with that token. The
    // two are equal if the thread has no token.
    Size own_before;
    Size own_through;
};

// Makes a window of the tokens that the last `build_histogram` gathered.
INLINE Window rank_gathered(Thread self, Size before, Size end, SHARED SharedStorage &smem) {
    const u32 count = end.count - before.count;
    Window window = {before, end, NOT_FOUND, before, before};
    if (self.index < count) {
        const u64 own = smem.ranks[self.index];
        for (u32 other = 0; other < count; other++) {
            const Size size = {1, smem.weights[other]};
            window.own_before = smem.ranks[other] < own ? plus(window.own_before, size) : window.own_before;
        }
        window.own_token = u32(own) & TOKEN_MASK;
        window.own_through = plus(window.own_before, Size{1, smem.weights[self.index]});
    }
    return window;
}

// Returns the window in which the ranking reaches `goal`. If it never does, the result is an empty
// window at the end of the ranking.
template <typename T>
INLINE Window find_window(Thread self, Logits logits, u64 head_end, Size goal, SHARED SharedStorage &smem) {
    const Size unreachable = {NOT_FOUND, 0};
    Size before = {0, 0};
    Range range = make_range(self, rank_of(logits.max_order, 0), head_end);
    while (true) {
        const bool fits = build_histogram<T>(self, logits, range, smem) <= self.count;
        const u64 mass = u64(shared_atomic_load(smem.bin_highs[self.index])) << 32 | shared_atomic_load(smem.bin_lows[self.index]);
        const Size own = {shared_atomic_load(smem.bin_counts[self.index]), mass};
        // If a bin reaches the goal, `bin.size` is the prefix before that bin. If none does, it is the
        // prefix through the whole range, which is what a range that fits needs for its window.
        const Answer bin = block_scan_until(self, before, own, fits ? unreachable : goal, smem);
        if (fits && reaches(bin.size, goal)) {
            return rank_gathered(self, before, bin.size, smem);
        }
        before = bin.size;
        // The search goes on inside the bin that was found, or else in the rest of the ranking.
        if (bin.value != NOT_FOUND) {
            const u64 first = range.first + (u64(bin.value) << range.shift);
            const u64 last = first + (u64(1) << range.shift) - 1;
            range = make_range(self, first, last < range.last ? last : range.last);
        } else if (range.last < LAST_RANK) {
            range = make_range(self, range.last + 1, LAST_RANK);
        } else {
            return rank_gathered(self, before, before, smem);
        }
    }
}

// Finds the shortest prefix of the ranking that reaches `goal`, and returns its last token and its
// size. If all the tokens that have weight fall short of the goal, it returns `NOT_FOUND` and their
// size. `window` is kept between calls, so a goal that lies in the same window needs no new histogram.
template <typename T>
INLINE Answer find_rank(Thread self, Logits logits, u64 head_end, Size goal, LOCAL Window &window,
                        SHARED SharedStorage &smem) {
    if (reaches(window.before, goal) || !reaches(window.end, goal)) {
        window = find_window<T>(self, logits, head_end, goal, smem);
    }
    const bool found = reaches(window.own_through, goal) && !reaches(window.own_before, goal);
    return block_broadcast(self, found, Answer{window.own_token, window.own_through}, window.end, smem);
}
