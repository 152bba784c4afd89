// What the kernels from rows to rows share. A team of threads owns a row: one warp of a block if the
// row is short, and else the whole block. Thread `i` of the team takes every `size`-th pack from pack
// `i` on, so that a warp reads adjacent memory. It keeps up to `HELD` elements in registers.
//
// Each operator has two forms, which give a row the same bits. The dense one is for `DenseRow`s that are evenly
// spaced and fit the registers, as nearly all of a model's are. The strided one takes any view, and reads
// again what a row has beyond the registers.

struct Team {
    u64 row_index;
    u32 size;
    u32 member;
};

INLINE Team join_team(Thread self, u32 size) {
    if (size == WARP) {
        return Team{u64(self.block) * (self.count / WARP) + self.warp, size, self.lane};
    }
    return Team{self.block, size, self.index};
}

struct RowSet {
    Row out;
    Row x;
    Row other;
};

INLINE RowSet find_rows(UNIFORM RowsGeometry &rows, u64 index) {
    RowSet set = {{rows.out.start, rows.out.element, rows.len},
                  {rows.x.start, rows.x.element, rows.len},
                  {rows.other.start, rows.other.element, rows.len}};
    UNROLL for (int axis = 0; axis < MAX_AXES; axis++) {
        if (index != 0) {
            const u64 digit = take_digit(index, rows.axis_sizes[axis]);
            set.out.start += digit * rows.out.axes[axis];
            set.x.start += digit * rows.x.axes[axis];
            set.other.start += digit * rows.other.axes[axis];
        }
    }
    return set;
}

INLINE DenseRow dense_row(UNIFORM DenseStrides &strides, u32 index) { return DenseRow{strides.start + index * strides.row}; }

// Gives each lane one warp's result, or `identity`. `partials` serves one call only.
INLINE float share_between_warps(Thread self, float result, float identity, SHARED float *partials) {
    if (self.lane == 0) {
        partials[self.warp] = result;
    }
    block_barrier();
    return self.lane < self.count / WARP ? partials[self.lane] : identity;
}

INLINE float team_sum(Thread self, Team team, float value, SHARED float *partials) {
    const float sum = warp_sum(value);
    return team.size == WARP ? sum : warp_sum(share_between_warps(self, sum, 0.0f, partials));
}

// `value` is not NaN.
INLINE float team_max(Thread self, Team team, float value, SHARED float *partials) {
    const float max = warp_max(value);
    return team.size == WARP ? max : warp_max(share_between_warps(self, max, -INFINITE, partials));
}
