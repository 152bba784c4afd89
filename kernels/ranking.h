// A block finds places in one row's ranking, without sorting the row.
//
// It surveys a range of ranks, skipping each tile whose maximum lies below the range. If the range has
// at most one token per thread, every thread takes one and adds up those that rank above it: that window
// then answers by a single comparison. Otherwise a histogram narrows the range to one bin. The first
// range ends at a tile maximum, which for a model's logits leaves few more tokens than were asked for.
//
// Every thread calls each function here, with the same arguments unless they are named `own`.

#define NOBODY 0xffffffffu

// The size of a set of tokens.
struct Size {
    u32 count;
    u64 mass;
};

INLINE Size plus(Size a, Size b) { return Size{a.count + b.count, a.mass + b.mass}; }
INLINE Size minus(Size a, Size b) { return Size{a.count - b.count, a.mass - b.mass}; }

// A goal is a count or a mass, and its other field is 0.
INLINE bool reaches(Size size, Size goal) { return size.count >= goal.count && size.mass >= goal.mass; }

struct Workspace {
    u64 ranks[MAX_THREADS];
    u64 weights[MAX_THREADS];
    u64 warp_masses[MAX_WARPS];
    u64 answer_mass;
    u32 warp_counts[MAX_WARPS];
    u32 answer_count;
    u32 answer;
    Counter gathered;
    // One bin per thread. Metal cannot add 64 bits atomically, so a mass is two words.
    Counter bin_counts[MAX_THREADS];
    Counter bin_lows[MAX_THREADS];
    Counter bin_highs[MAX_THREADS];
};

struct Answer {
    u32 value;
    Size size;
};

// Hands everyone the answer of the one thread that has it, or `NOBODY`.
INLINE Answer publish(Thread self, bool own_is_answer, Answer own, Size otherwise, SHARED Workspace &space) {
    block_barrier();
    if (self.index == 0) {
        space.answer = NOBODY, space.answer_count = otherwise.count, space.answer_mass = otherwise.mass;
    }
    block_barrier();
    if (own_is_answer) {
        space.answer = own.value, space.answer_count = own.size.count, space.answer_mass = own.size.mass;
    }
    block_barrier();
    return Answer{space.answer, Size{space.answer_count, space.answer_mass}};
}

// Adds the threads' sizes to `before`, in order. Gives the thread at which `goal` is reached and the sum
// before it, or `NOBODY` and the whole sum.
INLINE Answer locate(Thread self, Size before, Size own, Size goal, SHARED Workspace &space) {
    Size through = own;
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 low = from_lane_below(u32(through.mass), distance);
        const u32 high = from_lane_below(u32(through.mass >> 32), distance);
        const Size below = {from_lane_below(through.count, distance), u64(high) << 32 | low};
        through = self.lane >= distance ? plus(through, below) : through;
    }
    if (self.lane == WARP - 1) {
        space.warp_counts[self.warp] = through.count, space.warp_masses[self.warp] = through.mass;
    }
    block_barrier();
    Size total = before;
    for (u32 warp = 0; warp < self.count / WARP; warp++) {
        through = warp == self.warp ? plus(through, total) : through;
        total = plus(total, Size{space.warp_counts[warp], space.warp_masses[warp]});
    }
    const Size preceding = minus(through, own);
    const bool found = reaches(through, goal) && !reaches(preceding, goal);
    return publish(self, found, Answer{self.index, preceding}, total, space);
}

// A row of logits, with the order of each tile's maximum.
struct Logits {
    GLOBAL const char *buffer;
    GLOBAL const TileSummary *tiles;
    Row row;
    u32 tile_count;
    u32 max_order;
    Weigher weigher;
};

// The last rank that ties with the `wanted`-th best of the threads' tile maxima. At least `wanted` tokens
// rank that high.
INLINE u64 end_of_head(Thread self, Logits logits, u32 wanted, SHARED Workspace &space) {
    const u32 groups = logits.tile_count < self.count ? logits.tile_count : self.count;
    wanted = wanted == 0 ? (groups + 1) / 2 : wanted;
    if (wanted > groups || logits.row.len <= self.count) {
        return LAST_RANK;
    }
    u32 order = 0;
    for (u32 tile = self.index; tile < logits.tile_count; tile += self.count) {
        order = logits.tiles[tile].max_order > order ? logits.tiles[tile].max_order : order;
    }
    const u64 own = rank_of(order, self.index);
    space.ranks[self.index] = own;
    block_barrier();
    u32 place = 0;
    for (u32 other = 0; other < groups && self.index < groups; other++) {
        place += space.ranks[other] <= own ? 1 : 0;
    }
    const Size none = {0, 0};
    return rank_of(publish(self, place == wanted, Answer{order, none}, none, space).value, 0xffffffu);
}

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

template <typename T>
INLINE void survey_tile(Thread self, Logits logits, u32 tile, Range range, SHARED Workspace &space) {
    const u32 at = tile * TILE_LOGITS + self.lane * LANE_LOGITS;
    const Pack<LANE_LOGITS> pack = load_pack<T, LANE_LOGITS>(logits.buffer, logits.row, at, -INFINITE);
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
        const u64 rank = rank_of(order_of(pack.values[i]), at + i);
        const float level = level_of(logits.weigher, pack.values[i]);
        if (rank >= range.first && rank <= range.last && level >= LOWEST_LEVEL) {
            const u64 weight = weight_of(level);
            const u32 bin = u32((rank - range.first) >> range.shift), low = u32(weight);
            const u32 carry = counter_add(space.bin_lows[bin], low) + low < low ? 1 : 0;
            counter_add(space.bin_highs[bin], u32(weight >> 32) + carry);
            counter_add(space.bin_counts[bin], 1);
            const u32 slot = counter_add(space.gathered, 1);
            if (slot < self.count) {
                space.ranks[slot] = rank, space.weights[slot] = weight;
            }
        }
    }
}

// Bins the tokens in `range` that can have weight, and gathers the first that come. Returns their number.
template <typename T> INLINE u32 survey(Thread self, Logits logits, Range range, SHARED Workspace &space) {
    block_barrier();
    counter_set(space.bin_counts[self.index], 0);
    counter_set(space.bin_lows[self.index], 0);
    counter_set(space.bin_highs[self.index], 0);
    if (self.index == 0) {
        counter_set(space.gathered, 0);
    }
    block_barrier();
    // Neighbouring tiles go to different warps, because a vocabulary's likely tokens lie close together.
    const u32 warps = self.count / WARP;
    for (u32 first = self.warp; first < logits.tile_count; first += self.count) {
        const u32 tile = first + self.lane * warps;
        const u32 order = tile < logits.tile_count ? logits.tiles[tile].max_order : NEGATIVE_INFINITY_ORDER;
        const bool matters = rank_of(order, 0) <= range.last && level_of(logits.weigher, logit_of(order)) >= LOWEST_LEVEL;
        for (u32 lanes = lanes_where(self, matters); lanes != 0; lanes &= lanes - 1) {
            survey_tile<T>(self, logits, first + lowest_bit(lanes) * warps, range, space);
        }
    }
    block_barrier();
    return counter_get(space.gathered);
}

// A stretch of the ranking, with at most one token per thread.
struct Window {
    Size before;
    Size end;
    u32 own_token;
    // All tokens that rank above this thread's, and with it. They are equal if it has none.
    Size own_before;
    Size own_through;
};

INLINE Window rank_gathered(Thread self, Size before, Size end, SHARED Workspace &space) {
    const u32 count = end.count - before.count;
    Window window = {before, end, NOBODY, before, before};
    if (self.index < count) {
        const u64 own = space.ranks[self.index];
        for (u32 other = 0; other < count; other++) {
            const Size size = {1, space.weights[other]};
            window.own_before = space.ranks[other] < own ? plus(window.own_before, size) : window.own_before;
        }
        window.own_token = u32(own) & 0xffffffu;
        window.own_through = plus(window.own_before, Size{1, space.weights[self.index]});
    }
    return window;
}

// The window that holds `goal`, or an empty one at the end of the ranking.
template <typename T>
INLINE Window find_window(Thread self, Logits logits, u64 head_end, Size goal, SHARED Workspace &space) {
    const Size unreachable = {NOBODY, 0};
    Size before = {0, 0};
    Range range = make_range(self, rank_of(logits.max_order, 0), head_end);
    while (true) {
        const bool fits = survey<T>(self, logits, range, space) <= self.count;
        const u64 mass = u64(counter_get(space.bin_highs[self.index])) << 32 | counter_get(space.bin_lows[self.index]);
        const Size own = {counter_get(space.bin_counts[self.index]), mass};
        const Answer bin = locate(self, before, own, fits ? unreachable : goal, space);
        if (fits && reaches(bin.size, goal)) {
            return rank_gathered(self, before, bin.size, space);
        }
        before = bin.size;
        if (bin.value != NOBODY) {
            const u64 first = range.first + (u64(bin.value) << range.shift);
            const u64 last = first + (u64(1) << range.shift) - 1;
            range = make_range(self, first, last < range.last ? last : range.last);
        } else if (range.last < LAST_RANK) {
            range = make_range(self, range.last + 1, LAST_RANK);
        } else {
            return rank_gathered(self, before, before, space);
        }
    }
}

// The last token of the shortest prefix of the ranking that reaches `goal`, and that prefix's size. A goal
// beyond the tokens that have weight gives `NOBODY` and their size. `window` carries over between calls.
template <typename T>
INLINE Answer find_rank(Thread self, Logits logits, u64 head_end, Size goal, LOCAL Window &window,
                        SHARED Workspace &space) {
    if (reaches(window.before, goal) || !reaches(window.end, goal)) {
        window = find_window<T>(self, logits, head_end, goal, space);
    }
    const bool found = reaches(window.own_through, goal) && !reaches(window.own_before, goal);
    return publish(self, found, Answer{window.own_token, window.own_through}, window.end, space);
}
