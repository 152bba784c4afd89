// Helpers for the kernels that map input rows to output rows.
//
// A team of threads owns a row. The team is one warp of a block if the row is short, and otherwise
// the whole block. Its members take the row's packs in rotation, so that a warp reads adjacent
// memory, and each keeps up to `HELD` elements in registers:
//
//   pack     0  1  2  ...  size - 1  size  size + 1  ...
//   member   0  1  2  ...  size - 1  0     1         ...
//
// Each operator has two kernels, which give a row the same bits. The dense kernel is for
// `DenseRow`s that are evenly spaced and fit in registers, as nearly all rows of a model do. The
// strided kernel takes any view, and reloads the part of a row that does not fit in registers.

struct Team {
    u64 row_index;
    u32 size;
    // This thread's index within the team.
    u32 member;
};

INLINE Team join_team(Thread self, u32 size) {
    if (size == WARP) {
        return Team{u64(self.block) * (self.count / WARP) + self.warp, size, self.lane};
    }
    return Team{self.block, size, self.index};
}

// The corresponding rows of the output and of the two inputs.
struct RowSet {
    Row out;
    Row x;
    Row other;
};

// Locates row `index` in each tensor, by turning the index into a coordinate on each leading axis.
INLINE RowSet find_rows(UNIFORM RowsGeometry &rows, u64 index) {
    RowSet set = {{rows.out.start, rows.out.element, rows.len},
                  {rows.x.start, rows.x.element, rows.len},
                  {rows.other.start, rows.other.element, rows.len}};
    UNROLL for (int axis = 0; axis < MAX_AXES; axis++) {
        if (index != 0) {
            const u64 coordinate = divmod(index, rows.axis_sizes[axis]);
            set.out.start += coordinate * rows.out.axes[axis];
            set.x.start += coordinate * rows.x.axes[axis];
            set.other.start += coordinate * rows.other.axes[axis];
        }
    }
    return set;
}

INLINE DenseRow dense_row(UNIFORM DenseStrides &strides, u32 index) { return DenseRow{strides.start + index * strides.row}; }

// Exchanges the warps' results: lane `i` of every warp gets the result of warp `i`, or `identity`
// if the block has no such warp. No barrier follows the read, so each call needs its own
// `partials`.
INLINE float exchange_between_warps(Thread self, float result, float identity, SHARED float *partials) {
    if (self.lane == 0) {
        partials[self.warp] = result;
    }
    syncthreads();
    return self.lane < self.count / WARP ? partials[self.lane] : identity;
}

INLINE float team_reduce_sum(Thread self, Team team, float value, SHARED float *partials) {
    const float sum = warp_reduce_sum(value);
    return team.size == WARP ? sum : warp_reduce_sum(exchange_between_warps(self, sum, 0.0f, partials));
}

// The maximum of `value` over the team. No thread's `value` may be NaN.
INLINE float team_reduce_max(Thread self, Team team, float value, SHARED float *partials) {
    const float max = warp_reduce_max(value);
    return team.size == WARP ? max : warp_reduce_max(exchange_between_warps(self, max, -INF, partials));
}
