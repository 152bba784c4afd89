// The embedding lookup in a contiguous weight of floats, with a conversion. A thread moves one element. An
// ID past the last row reads nothing, and gives a row of NaN.

KERNEL(float_embedding, FloatEmbeddingParams) {
    const Thread self = THIS_THREAD;
    const u64 index = u64(self.block) * self.count + self.index;
    u64 row = index;
    const u64 column = divmod(row, p.inputs);
    if (row >= p.rows) {
        return;
    }
    const u32 id = ids[p.ids_start + row];
    float value = QUIET_NAN;
    if (id < p.outputs) {
        const Row from = Row{p.weight_start + id * p.inputs, 1, p.inputs};
        WITH_FORMAT(p.weight_format, T, value = load_one<T>(weight, from, column))
    }
    store_one(p.format, out, index, value);
}
