// Rejection sampling, as src/ops/next_tokens/request.rs defines it.
//
// One block takes each row, and turns its processed logits into the residual in place. Each thread
// owns one contiguous segment of the row, which no other thread reads or writes. The threads are
// thus in the order of their tokens, so a prefix sum over the threads is one over the row.

// The tokens from `begin` to `end` of a processed row, which one thread owns.
struct Segment {
    GLOBAL char *scratch;
    Row row;
    u32 begin;
    u32 end;
};

INLINE Segment own_segment(Thread self, GLOBAL char *scratch, Row row) {
    const u32 len = u32(row.len);
    const u32 each = (len / LANE_LOGITS + self.count - 1) / self.count * LANE_LOGITS;
    const u32 begin = self.index * each;
    return Segment{scratch, row, begin, begin + each < len ? begin + each : len};
}

INLINE bool holds(Segment own, u32 token) { return token >= own.begin && token < own.end; }

INLINE Size block_reduce_sum(Thread self, Size own, SHARED SharedStorage &smem) {
    return block_scan_until(self, Size{0, 0}, own, Size{NOT_FOUND, 0}, smem).size;
}

// Broadcasts the value of the one thread for which `own_is_answer` holds, or `NOT_FOUND` if none does.
INLINE u32 block_broadcast_value(Thread self, bool own_is_answer, u32 own_value, SHARED SharedStorage &smem) {
    return block_broadcast(self, own_is_answer, Answer{own_value, Size{0, 0}}, Size{0, 0}, smem).value;
}

// Replaces each logit of the segment by its odds if the filters keep the token, and otherwise by 0.
// Returns the segment's mass. If the filters go by rank, `last` is the last token that they keep.
// All threads of the block must call this.
INLINE u64 keep_odds_up_to(Thread self, Segment own, GLOBAL const RowSelection &selection, u32 last,
                           SHARED SharedStorage &smem) {
    const u32 own_order = holds(own, last) ? order_of(load_one<F32>(own.scratch, own.row, last)) : 0;
    const u32 last_order = block_broadcast_value(self, holds(own, last), own_order, smem);
    const u64 last_rank = selection.method == METHOD_BY_INDEX ? LAST_RANK : rank_of(last_order, last);
    const LogitScaler scaler = make_scaler(selection);
    u64 mass = 0;
    for (u32 at = own.begin; at < own.end; at += LANE_LOGITS) {
        Pack<LANE_LOGITS> pack = load_pack<F32, LANE_LOGITS>(own.scratch, own.row, at, 0.0f);
        UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
            const float level = level_of(scaler, pack.values[i]);
            const bool kept = rank_of(order_of(pack.values[i]), at + i) <= last_rank && level >= selection.min_level;
            pack.values[i] = kept ? odds_of(level) : 0.0f;
            mass += weight_of_odds(pack.values[i]);
        }
        store_pack<F32, LANE_LOGITS>(own.scratch, own.row, at, pack);
    }
    return mass;
}

// Sums a draft's probabilities over the segment. The result's `mass` is their weight, and its
// `count` is the number of invalid values, which are those not between 0 and 1.
template <typename T> INLINE Size weigh_draft(Segment own, GLOBAL const char *probabilities, Row draft) {
    Size size = {0, 0};
    for (u32 at = own.begin; at < own.end; at += LANE_LOGITS) {
        const Pack<LANE_LOGITS> pack = load_pack<T, LANE_LOGITS>(probabilities, draft, at, 0.0f);
        UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
            const bool fits = pack.values[i] >= 0.0f && pack.values[i] <= 1.0f;
            size = plus(size, Size{fits ? 0u : 1u, weight_of_odds(fits ? pack.values[i] : 0.0f)});
        }
    }
    return size;
}

// Subtracts a draft's scaled probabilities from the segment's residual, down to 0. Returns the mass
// that is left in the segment.
template <typename T> INLINE u64 subtract_draft(Segment own, GLOBAL const char *probabilities, Row draft, float scale) {
    u64 mass = 0;
    for (u32 at = own.begin; at < own.end; at += LANE_LOGITS) {
        const Pack<LANE_LOGITS> taken = load_pack<T, LANE_LOGITS>(probabilities, draft, at, 0.0f);
        Pack<LANE_LOGITS> pack = load_pack<F32, LANE_LOGITS>(own.scratch, own.row, at, 0.0f);
        UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
            pack.values[i] = fmax(fma(taken.values[i], -scale, pack.values[i]), 0.0f);
            mass += weight_of_odds(pack.values[i]);
        }
        store_pack<F32, LANE_LOGITS>(own.scratch, own.row, at, pack);
    }
    return mass;
}

// Returns the token at which the residual's mass reaches `goal` in index order. The block finds the
// segment that holds it, and that segment's thread walks to the token.
INLINE u32 draw_from_residual(Thread self, Segment own, u64 own_mass, u64 goal, SHARED SharedStorage &smem) {
    const Answer found = block_scan_until(self, Size{0, 0}, Size{0, own_mass}, Size{0, goal}, smem);
    u32 next = own.begin;
    if (self.index == found.value) {
        for (u64 mass = found.size.mass; mass < goal && next < own.end; next++) {
            mass += weight_of_odds(load_one<F32>(own.scratch, own.row, next));
        }
    }
    return block_broadcast_value(self, self.index == found.value, next - 1, smem);
}

// Tries the row's drafts in order, and replaces its entry of `tokens` by the first that is
// accepted, or else by a draw from the residual. If rounding leaves no residual, the entry stays as
// it is.
template <typename T>
INLINE void reject_drafts(Thread self, UNIFORM NextTokensParams &p, GLOBAL const char *probabilities,
                          GLOBAL const u64 *table, GLOBAL char *scratch, GLOBAL u32 *tokens, SHARED SharedStorage &smem) {
    GLOBAL const NodeSettings &node = node_of(p, table, self.block);
    GLOBAL const RowSelection &selection = ((GLOBAL const RowSelection *)table)[self.block];
    if (node.trials.count == 0 || !has_weights(selection)) {
        return;
    }
    const Row row = processed_row(p, self.block);
    const Segment own = own_segment(self, scratch, row);
    // If the filters go by rank, the host had `draw_token` draw the last token that they keep.
    const u32 drawn = tokens[self.block];
    u64 own_mass = keep_odds_up_to(self, own, selection, drawn, smem);
    u64 mass = block_reduce_sum(self, Size{0, own_mass}, smem).mass;

    u32 token = NOT_FOUND;
    NO_UNROLL for (u64 index = 0; index < node.trials.count && token == NOT_FOUND; index++) {
        GLOBAL const Trial &trial = items_of<Trial>(table, node.trials)[index];
        const Row draft = logits_row(p.input, trial.row);
        const Size size = block_reduce_sum(self, weigh_draft<T>(own, probabilities, draft), smem);
        if (size.count != 0 || size.mass == 0) {
            token = BAD_PROBABILITIES;
            break;
        }
        const float scale = float(mass) / float(size.mass);
        const float odds = holds(own, trial.token) ? load_one<F32>(scratch, row, trial.token) : 0.0f;
        const float scaled = load_one<T>(probabilities, draft, trial.token) * scale;
        token = block_broadcast_value(self, weight_of_odds(odds) != 0 && trial.uniform * scaled <= odds, trial.token, smem);
        if (token == NOT_FOUND) {
            own_mass = subtract_draft<T>(own, probabilities, draft, scale);
            mass = block_reduce_sum(self, Size{0, own_mass}, smem).mass;
            token = mass == 0 ? drawn : NOT_FOUND;
        }
    }
    if (token == NOT_FOUND) {
        token = draw_from_residual(self, own, own_mass, fraction_of(node.residual_uniform, mass), smem);
    }
    if (self.index == 0) {
        tokens[self.block] = token;
    }
}
