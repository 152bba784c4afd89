// Compacts a cache after verification, by copying and swapping slots.
//
// Each thread owns one unit of up to 16 bytes in the rows of one head, in the keys or the values of
// one layer of one sequence. It makes all of that sequence's moves on its unit, in order. No thread
// writes bytes that another uses, so any number of moves in any order need no barrier and no
// temporary storage.

// Where a thread's unit lies in every slot, counted in units, and the moves to make on it.
struct Column {
    u64 start;
    u64 page_stride;
    u64 slot_stride;
    GLOBAL const SlotMove *moves;
    u64 move_count;
};

template <typename Unit> INLINE void make_moves(GLOBAL char *memory, Column column) {
    GLOBAL Unit *units = (GLOBAL Unit *)memory + column.start;
    for (u64 i = 0; i < column.move_count; i++) {
        GLOBAL const SlotMove &move = column.moves[i];
        GLOBAL Unit *to = units + move.to.page * column.page_stride + move.to.slot * column.slot_stride;
        GLOBAL Unit *from = units + move.from.page * column.page_stride + move.from.slot * column.slot_stride;
        const Unit moved = *from;
        if (move.swap != 0) {
            *from = *to;
        }
        *to = moved;
    }
}

// The upload table holds:
//
//   [ for each group: each sequence's end in its list of moves, the `SlotMove`s | a `CacheLayer` for each layer ]
INLINE void keep_accepted(Thread self, UNIFORM KeepAcceptedParams &p, GLOBAL char *memory, GLOBAL const u64 *table) {
    u64 layer_index = self.block;
    // Once the unit and the head are divided out, `side` is 0 for keys and 1 for values.
    u64 side = divmod(layer_index, p.blocks_per_sequence) * self.count + self.index;
    const u64 sequence = divmod(layer_index, p.sequences);
    GLOBAL const CacheLayer &layer = ((GLOBAL const CacheLayer *)(table + p.layers_at))[p.first_layer + layer_index];
    const u64 unit = divmod(side, layer.units);
    const u64 head = divmod(side, layer.heads);
    if (side >= 2 || sequence >= layer.moves.sequences) {
        return;
    }

    const u64 first = sequence == 0 ? 0 : table[layer.moves.ends_at + sequence - 1];
    const Column column = {layer.keys.start + side * layer.to_values + head * layer.keys.head + unit * layer.keys.element,
                           layer.keys.outer, layer.keys.token, (GLOBAL const SlotMove *)(table + layer.moves.moves_at) + first,
                           table[layer.moves.ends_at + sequence] - first};
    // A block serves one layer, so all its threads take one branch.
    if (layer.unit_bytes == 16) {
        make_moves<uint4>(memory, column);
    } else if (layer.unit_bytes == 8) {
        make_moves<uint2>(memory, column);
    } else if (layer.unit_bytes == 4) {
        make_moves<u32>(memory, column);
    } else if (layer.unit_bytes == 2) {
        make_moves<u16>(memory, column);
    } else if (layer.unit_bytes == 1) {
        make_moves<u8>(memory, column);
    }
}
