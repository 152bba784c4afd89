// Writes the report from which the host computes log-probabilities, as
// src/ops/next_tokens/report.rs defines it. Each entry has 32 bits:
//
//   [ drawn token's logit | max logit | mass, low | mass, high | (token, logit) pairs ]
//
// One warp takes each row. Each lane owns every 32nd tile, and no other lane touches those tiles'
// summaries. The next alternative is the best rank that any tile has left, and only that tile is
// then read again, to find its next best.

INLINE u64 best_of_own_tiles(Thread self, GLOBAL const RawTile *tiles, u32 count) {
    u64 best = LAST_RANK;
    for (u32 tile = self.lane; tile < count; tile += WARP) {
        best = tiles[tile].rank < best ? tiles[tile].rank : best;
    }
    return best;
}

template <typename T>
INLINE void report_row(Thread self, UNIFORM NextTokensParams &p, GLOBAL const char *logits, GLOBAL const u64 *table,
                       GLOBAL char *scratch, GLOBAL u32 *result) {
    GLOBAL const NodeSettings &node = node_of(p, table, self.block);
    if (node.report == 0) {
        return;
    }
    const Row row = raw_row(p, node, self.block);
    const u32 tile_count = u32(p.input.tiles);
    GLOBAL RawTile *tiles = (GLOBAL RawTile *)(scratch + p.raw_tiles) + self.block * p.input.tiles;
    GLOBAL u32 *report = result + node.report;

    u64 own_best = best_of_own_tiles(self, tiles, tile_count);
    u64 mass = 0;
    const float max = logit_of_rank(warp_reduce_best_rank(own_best));
    for (u32 tile = self.lane; tile < tile_count; tile += WARP) {
        const u64 weight = weight_of((logit_of_rank(tiles[tile].rank) - max) * LOG2_E);
        mass += tiles[tile].mass != 0 ? fraction_of(2 * tiles[tile].mass, weight) : 0;
    }
    mass = warp_reduce_mass(mass);
    if (self.lane == 0) {
        const u32 token = result[self.block];
        report[0] = token < row.len ? float_as_uint(load_one<T>(logits, row, token)) : 0;
        report[1] = float_as_uint(max), report[2] = u32(mass), report[3] = u32(mass >> 32);
    }

    for (u32 place = 0; place < node.alternatives; place++) {
        const u64 best = warp_reduce_best_rank(own_best);
        const bool listed = best < rank_of(NEGATIVE_INFINITY_ORDER, 0);
        const u32 token = u32(best) & 0xffffffu;
        const u32 tile = token / TILE_LOGITS;
        if (self.lane == 0) {
            report[REPORT_HEADER + 2 * place] = listed ? token : NOT_FOUND;
            report[REPORT_HEADER + 2 * place + 1] = float_as_uint(logit_of_rank(best));
        }
        if (listed) {
            const u32 at = tile * TILE_LOGITS + self.lane * LANE_LOGITS;
            const u64 next = best_rank_from(best + 1, load_pack<T, LANE_LOGITS>(logits, row, at, -INF), at);
            if (self.lane == tile % WARP) {
                tiles[tile].rank = next;
                own_best = best_of_own_tiles(self, tiles, tile_count);
            }
        }
    }
}
