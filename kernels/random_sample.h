// Draws a token from each row of logits, in up to three kernels:
//
//   find_maxima   One warp per tile finds the tile's maximum, and raises the row's.
//   find_masses   One warp per tile sums the tile's weights, if the row needs them.
//   draw_token    One block per row draws the token from those summaries. It reads only the few
//                 tiles that they point to.
//
// The first two spread even a single row over the whole GPU.

INLINE Row logits_row(UNIFORM RandomSampleParams &p, u64 row) {
    return Row{p.start + row * p.row_stride, p.stride, p.vocabulary};
}

INLINE u64 warp_sum_of_masses(u64 mass) {
    // The low 26 bits and the bits above them are summed apart, each in 32 bits. The whole sum has
    // at most 58 bits, so neither part overflows.
    return (u64(warp_sum(u32(mass >> 26))) << 26) + warp_sum(u32(mass) & 0x3ffffffu);
}

// A warp stores the order of its tile's maximum, and atomically raises the row's maximum to it.
INLINE void record_maximum(Thread self, Pack<LANE_LOGITS> pack, GLOBAL RowSelection &selection,
                           GLOBAL TileSummary &tile) {
    u32 max = 0;
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
        const u32 order = order_of(pack.values[i]);
        max = order > max ? order : max;
    }
    max = warp_max(max);
    if (self.lane == 0) {
        tile.max_order = max;
        raise_to(&selection.max_order, max);
    }
}

template <typename T>
INLINE void find_maxima(Thread self, UNIFORM RandomSampleParams &p, GLOBAL const char *logits,
                        GLOBAL RowSelection *selections, GLOBAL TileSummary *tiles) {
    const u64 summary = u64(self.block) * (self.count / WARP) + self.warp;
    u64 row = summary;
    const u64 at = take_digit(row, p.tiles) * TILE_LOGITS + self.lane * LANE_LOGITS;
    if (row >= p.rows) {
        return;
    }
    const Pack<LANE_LOGITS> pack = load_pack<T, LANE_LOGITS>(logits, logits_row(p, row), at, -INFINITE);
    record_maximum(self, pack, selections[row], tiles[summary]);
}

// Whether the row's maximum is finite. Otherwise its levels and weights are not defined.
INLINE bool has_weights(GLOBAL const RowSelection &selection) {
    return selection.max_order > NEGATIVE_INFINITY_ORDER && selection.max_order < POSITIVE_INFINITY_ORDER;
}

template <typename T>
INLINE void find_masses(Thread self, UNIFORM RandomSampleParams &p, GLOBAL const char *logits,
                        GLOBAL const RowSelection *selections, GLOBAL TileSummary *tiles) {
    const u64 summary = u64(self.block) * (self.count / WARP) + self.warp;
    u64 row = summary;
    const u64 at = take_digit(row, p.tiles) * TILE_LOGITS + self.lane * LANE_LOGITS;
    if (row >= p.rows || selections[row].needs_masses == 0 || !has_weights(selections[row])) {
        return;
    }
    const Weigher weigher = make_weigher(selections[row]);
    const float min_level = selections[row].min_level;
    u64 mass = 0;
    u64 likely_mass = 0;
    if (level_of(weigher, logit_of(tiles[summary].max_order)) >= LOWEST_LEVEL) {
        const Pack<LANE_LOGITS> pack = load_pack<T, LANE_LOGITS>(logits, logits_row(p, row), at, -INFINITE);
        UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
            const float level = level_of(weigher, pack.values[i]);
            const u64 weight = weight_of(level);
            mass += weight;
            likely_mass += level >= min_level ? weight : 0;
        }
    }
    mass = warp_sum_of_masses(mass), likely_mass = warp_sum_of_masses(likely_mass);
    if (self.lane == 0) {
        tiles[summary].mass = mass, tiles[summary].likely_mass = likely_mass;
    }
}

// Returns the row's whole mass or, with `likely`, the mass of the tokens that min-p keeps.
INLINE u64 row_mass(Thread self, Logits logits, bool likely, SHARED Workspace &space) {
    u64 own = 0;
    for (u32 tile = self.index; tile < logits.tile_count; tile += self.count) {
        own += likely ? logits.tiles[tile].likely_mass : logits.tiles[tile].mass;
    }
    return locate(self, Size{0, 0}, Size{0, own}, Size{NOBODY, 0}, space).size.mass;
}

// Returns the token at which `goal` is reached in index order. A goal of a count counts the tokens
// that equal the row's maximum, and a goal of a mass adds the weights that min-p keeps. The block
// first finds the tile from the summaries, and then the token within it, with one thread per token.
template <typename T>
INLINE u32 find_by_index(Thread self, Logits logits, float min_level, Size goal, SHARED Workspace &space) {
    Answer found = {NOBODY, Size{0, 0}};
    u32 start = 0;
    for (u32 first = 0; first < logits.tile_count && found.value == NOBODY; first += self.count) {
        const u32 tile = first + self.index;
        Size own = {0, 0};
        if (tile < logits.tile_count) {
            own.count = logits.tiles[tile].max_order == logits.max_order ? 1 : 0;
            own.mass = goal.mass == 0 ? 0 : logits.tiles[tile].likely_mass;
        }
        found = locate(self, found.size, own, goal, space);
        start = (first + found.value) * TILE_LOGITS;
    }
    Size own = {0, 0};
    if (found.value != NOBODY && self.index < TILE_LOGITS && start + self.index < logits.row.len) {
        const float logit = load_one<T>(logits.buffer, logits.row, start + self.index);
        const float level = level_of(logits.weigher, logit);
        own.count = order_of(logit) == logits.max_order ? 1 : 0;
        own.mass = goal.mass != 0 && level >= min_level ? weight_of(level) : 0;
    }
    const u32 within = locate(self, found.size, own, goal, space).value;
    return within == NOBODY ? NOBODY : start + within;
}

// Draws a token under top-k or top-p, by walking the ranking from the best token on.
template <typename T>
INLINE u32 draw_by_rank(Thread self, Logits logits, GLOBAL const RowSelection &selection, SHARED Workspace &space) {
    const u32 top_k = selection.top_k;
    const bool has_top_p = selection.top_p != 0;
    const bool clipped = selection.method == METHOD_CLIPPED;
    const u64 whole = top_k == 0 || (clipped && has_top_p) ? row_mass(self, logits, false, space) : 0;
    // Min-p, or top-p under the clipped rule, limits the mass that the token is drawn from.
    u64 limit = selection.min_level > LOWEST_LEVEL ? row_mass(self, logits, true, space) : ~u64(0);
    if (clipped && has_top_p) {
        limit = portion(selection.top_p, whole);
    }
    const u64 head_end = end_of_head(self, logits, top_k, space);

    // Top-k, top-p and the draw each ask for a prefix of the tokens that the one before kept. A
    // filter that is off has an empty goal. All three go through one loop, so that the search is
    // compiled only once.
    const Size none = {0, 0};
    Window window = {none, none, NOBODY, none, none};
    Answer kept = {NOBODY, Size{0, whole}};
    NO_UNROLL for (int question = 0; question < 3; question++) {
        Size goal = {top_k, 0};
        if (question == 1) {
            goal = Size{0, has_top_p && !clipped ? portion(selection.top_p, kept.size.mass) : 0};
        } else if (question == 2) {
            goal = Size{0, portion(selection.uniform, kept.size.mass < limit ? kept.size.mass : limit)};
        }
        if (!reaches(none, goal)) {
            kept = find_rank<T>(self, logits, head_end, goal, window, space);
        }
    }
    return kept.value;
}

// One block draws one row's token. It must have at least `TILE_LOGITS` threads.
template <typename T>
INLINE void draw_token(Thread self, UNIFORM RandomSampleParams &p, GLOBAL const char *buffer,
                       GLOBAL const RowSelection *selections, GLOBAL const TileSummary *tiles, GLOBAL u32 *tokens,
                       SHARED Workspace &space) {
    GLOBAL const RowSelection &selection = selections[self.block];
    const Logits logits = {buffer,       tiles + self.block * p.tiles, logits_row(p, self.block),
                           u32(p.tiles), selection.max_order,          make_weigher(selection)};
    const bool greedy = selection.method == METHOD_GREEDY || selection.max_order == POSITIVE_INFINITY_ORDER;
    u32 token = selection.max_order == NAN_ORDER ? selection.nan_token : NOBODY;
    if (has_weights(selection) || selection.max_order == POSITIVE_INFINITY_ORDER) {
        if (greedy || selection.method == METHOD_BY_INDEX) {
            const u64 mass = greedy ? 0 : portion(selection.uniform, row_mass(self, logits, true, space));
            token = find_by_index<T>(self, logits, selection.min_level, Size{greedy ? 1u : 0u, mass}, space);
        } else {
            token = draw_by_rank<T>(self, logits, selection, space);
        }
    }
    if (self.index == 0) {
        tokens[self.block] = token;
    }
}
