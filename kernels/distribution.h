// Turns a processed row into the probabilities that src/ops/next_tokens/distribution.rs defines.
//
// There is one block, and each thread owns one segment of the row, as in rejection.h. `last` is the
// token that the highest random number drew, which is the last token that the filters keep.

INLINE void write_distribution(Thread self, UNIFORM NextTokensParams &p, u32 last, GLOBAL const u64 *table,
                               GLOBAL char *scratch, GLOBAL char *probabilities, SHARED SharedStorage &smem) {
    GLOBAL const RowSelection &selection = *(GLOBAL const RowSelection *)table;
    const Segment own = own_segment(self, scratch, processed_row(p, 0));
    // If the draw is not random, either `last` has probability 1, or the row has failed and `last`
    // equals no token.
    const bool is_random = has_weights(selection) && selection.method != METHOD_GREEDY;
    u64 mass = 1;
    if (is_random) {
        mass = block_reduce_sum(self, Size{0, keep_odds_up_to(self, own, selection, last, smem)}, smem).mass;
    }
    for (u32 at = own.begin; at < own.end; at += LANE_LOGITS) {
        Pack<LANE_LOGITS> pack = load_pack<F32, LANE_LOGITS>(scratch, own.row, at, 0.0f);
        UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
            const u64 weight = is_random ? weight_of_odds(pack.values[i]) : at + i == last ? 1 : 0;
            pack.values[i] = float(weight) / float(mass);
        }
        store_pack<F32, LANE_LOGITS>(probabilities, Row{0, 1, p.input.vocabulary}, at, pack);
    }
}
