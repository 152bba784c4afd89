// Inverse transform sampling with temperature, top-k, top-p and min-p, without a sort: the token is
// the one at which the cumulative weight reaches `uniform * total`. A *weight* is a token's
// unnormalised probability in fixed point (weights.h), and a *mass* is a sum of weights. Integer
// sums do not depend on their order, so a GPU draws the CPU's token.
//
// A row is cut into tiles of TILE_LOGITS. There are up to three launches, and the first two spread
// even a single row over the whole GPU:
//
//   find_maxima   One warp per tile reduces the tile's maximum, and takes the row's by `atomic_max`.
//   find_masses   One warp per tile reduces the tile's mass, if the row needs it.
//   draw_token    One block per row draws the token, and reads only the few tiles that those
//                 summaries point to.
//
// The settings pick how `draw_token` searches:
//
//   greedy               `find_by_index`: the first token that equals the maximum (argmax)
//   temperature, min-p   `find_by_index`: a prefix sum over the tiles' masses, then over one tile
//   top-k, top-p         `draw_by_rank`: the radix select of ranking.h

INLINE Row logits_row(UNIFORM RandomSampleParams &p, u64 row) {
    return Row{p.start + row * p.row_stride, p.stride, p.vocabulary};
}

INLINE u64 warp_reduce_mass(u64 mass) {
    // The low 26 bits and the bits above them are summed apart, each in 32 bits. The whole sum has
    // at most 58 bits, so neither part overflows.
    return (u64(warp_reduce_sum(u32(mass >> 26))) << 26) + warp_reduce_sum(u32(mass) & 0x3ffffffu);
}

// A warp stores the order of its tile's maximum, and atomically raises the row's maximum to it.
INLINE void record_maximum(Thread self, Pack<LANE_LOGITS> pack, GLOBAL RowSelection &selection,
                           GLOBAL TileSummary &tile) {
    u32 max = 0;
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
        const u32 order = order_of(pack.values[i]);
        max = order > max ? order : max;
    }
    max = warp_reduce_max(max);
    if (self.lane == 0) {
        tile.max_order = max;
        atomic_max(&selection.max_order, max);
    }
}

template <typename T>
INLINE void find_maxima(Thread self, UNIFORM RandomSampleParams &p, GLOBAL const char *logits,
                        GLOBAL RowSelection *selections, GLOBAL TileSummary *tiles) {
    const u64 summary = u64(self.block) * (self.count / WARP) + self.warp;
    u64 row = summary;
    const u64 at = divmod(row, p.tiles) * TILE_LOGITS + self.lane * LANE_LOGITS;
    if (row >= p.rows) {
        return;
    }
    const Pack<LANE_LOGITS> pack = load_pack<T, LANE_LOGITS>(logits, logits_row(p, row), at, -INF);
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
    const u64 at = divmod(row, p.tiles) * TILE_LOGITS + self.lane * LANE_LOGITS;
    if (row >= p.rows || selections[row].needs_masses == 0 || !has_weights(selections[row])) {
        return;
    }
    const LogitScaler scaler = make_scaler(selections[row]);
    const float min_level = selections[row].min_level;
    u64 mass = 0;
    u64 likely_mass = 0;
    if (level_of(scaler, logit_of(tiles[summary].max_order)) >= LOWEST_LEVEL) {
        const Pack<LANE_LOGITS> pack = load_pack<T, LANE_LOGITS>(logits, logits_row(p, row), at, -INF);
        UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
            const float level = level_of(scaler, pack.values[i]);
            const u64 weight = weight_of(level);
            mass += weight;
            likely_mass += level >= min_level ? weight : 0;
        }
    }
    mass = warp_reduce_mass(mass), likely_mass = warp_reduce_mass(likely_mass);
    if (self.lane == 0) {
        tiles[summary].mass = mass, tiles[summary].likely_mass = likely_mass;
    }
}

// Returns the row's whole mass or, with `likely`, the mass of the tokens that min-p keeps.
INLINE u64 row_mass(Thread self, Logits logits, bool likely, SHARED SharedStorage &smem) {
    u64 own = 0;
    for (u32 tile = self.index; tile < logits.tile_count; tile += self.count) {
        own += likely ? logits.tiles[tile].likely_mass : logits.tiles[tile].mass;
    }
    return block_scan_until(self, Size{0, 0}, Size{0, own}, Size{NOT_FOUND, 0}, smem).size.mass;
}

// Returns the token at which `goal` is reached in index order. A goal of a count counts the tokens
// that equal the row's maximum, and a goal of a mass adds the weights that min-p keeps. The block
// first finds the tile from the summaries, and then the token within it, with one thread per token.
template <typename T>
INLINE u32 find_by_index(Thread self, Logits logits, float min_level, Size goal, SHARED SharedStorage &smem) {
    Answer found = {NOT_FOUND, Size{0, 0}};
    u32 start = 0;
    for (u32 first = 0; first < logits.tile_count && found.value == NOT_FOUND; first += self.count) {
        const u32 tile = first + self.index;
        Size own = {0, 0};
        if (tile < logits.tile_count) {
            own.count = logits.tiles[tile].max_order == logits.max_order ? 1 : 0;
            own.mass = goal.mass == 0 ? 0 : logits.tiles[tile].likely_mass;
        }
        found = block_scan_until(self, found.size, own, goal, smem);
        start = (first + found.value) * TILE_LOGITS;
    }
    Size own = {0, 0};
    if (found.value != NOT_FOUND && self.index < TILE_LOGITS && start + self.index < logits.row.len) {
        const float logit = load_one<T>(logits.buffer, logits.row, start + self.index);
        const float level = level_of(logits.scaler, logit);
        own.count = order_of(logit) == logits.max_order ? 1 : 0;
        own.mass = goal.mass != 0 && level >= min_level ? weight_of(level) : 0;
    }
    const u32 within = block_scan_until(self, found.size, own, goal, smem).value;
    return within == NOT_FOUND ? NOT_FOUND : start + within;
}

// Draws a token under top-k or top-p, by walking the ranking from the best token on.
template <typename T>
INLINE u32 draw_by_rank(Thread self, Logits logits, GLOBAL const RowSelection &selection, SHARED SharedStorage &smem) {
    const u32 top_k = selection.top_k;
    const bool has_top_p = selection.top_p != 0;
    const bool clipped = selection.method == METHOD_CLIPPED;
    const u64 whole = top_k == 0 || (clipped && has_top_p) ? row_mass(self, logits, false, smem) : 0;
    // Min-p, or top-p under the clipped rule, limits the mass that the token is drawn from.
    u64 limit = selection.min_level > LOWEST_LEVEL ? row_mass(self, logits, true, smem) : ~u64(0);
    if (clipped && has_top_p) {
        limit = fraction_of(selection.top_p, whole);
    }
    const u64 head_end = end_of_head(self, logits, top_k, smem);

    // Top-k, top-p and the draw each ask for a prefix of the tokens that the one before kept. A
    // filter that is off has an empty goal. All three go through one loop, so that the search is
    // compiled only once.
    const Size none = {0, 0};
    Window window = {none, none, NOT_FOUND, none, none};
    Answer kept = {NOT_FOUND, Size{0, whole}};
    NO_UNROLL for (int question = 0; question < 3; question++) {
        Size goal = {top_k, 0};
        if (question == 1) {
            goal = Size{0, has_top_p && !clipped ? fraction_of(selection.top_p, kept.size.mass) : 0};
        } else if (question == 2) {
            goal = Size{0, fraction_of(selection.uniform, kept.size.mass < limit ? kept.size.mass : limit)};
        }
        if (!reaches(none, goal)) {
            kept = find_rank<T>(self, logits, head_end, goal, window, smem);
        }
    }
    return kept.value;
}

// One block draws one row's token. It must have at least `TILE_LOGITS` threads.
template <typename T>
INLINE void draw_token(Thread self, UNIFORM RandomSampleParams &p, GLOBAL const char *buffer,
                       GLOBAL const RowSelection *selections, GLOBAL const TileSummary *tiles, GLOBAL u32 *tokens,
                       SHARED SharedStorage &smem) {
    GLOBAL const RowSelection &selection = selections[self.block];
    const Logits logits = {buffer,       tiles + self.block * p.tiles, logits_row(p, self.block),
                           u32(p.tiles), selection.max_order,          make_scaler(selection)};
    const bool greedy = selection.method == METHOD_GREEDY || selection.max_order == POSITIVE_INFINITY_ORDER;
    u32 token = selection.max_order == NAN_ORDER ? selection.nan_token : NOT_FOUND;
    if (has_weights(selection) || selection.max_order == POSITIVE_INFINITY_ORDER) {
        if (greedy || selection.method == METHOD_BY_INDEX) {
            const u64 mass = greedy ? 0 : fraction_of(selection.uniform, row_mass(self, logits, true, smem));
            token = find_by_index<T>(self, logits, selection.min_level, Size{greedy ? 1u : 0u, mass}, smem);
        } else {
            token = draw_by_rank<T>(self, logits, selection, smem);
        }
    }
    if (self.index == 0) {
        tokens[self.block] = token;
    }
}
