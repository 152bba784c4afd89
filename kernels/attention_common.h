// Helpers that the plain attention kernel and the tensor-core kernel both use.

// Returns a sequence's page table, which is indexed by `slot / page_size`. The step table leaves
// out the pages that a window has freed, so the offset of entry 0, the sequence's origin, is
// signed.
INLINE GLOBAL const u32 *page_table_of(GLOBAL const u32 *table, u32 origins_at, u32 sequence) {
    return table + int(table[origins_at + sequence]);
}

// Returns the softmax's denominator: a row's sum of weights, plus the weight of its head's sink if
// the layer has sinks. All weights are relative to the score `max`.
INLINE float with_sink(UNIFORM Finish &finish, GLOBAL const char *sinks, u32 head, float weight, float max) {
    if (finish.has_sinks == 0) {
        return weight;
    }
    float sink = 0.0f;
    WITH_FORMAT(finish.sink_format, T, sink = load_one<T>(sinks, Row{finish.sink_start, finish.sink_stride, 0}, head))
    return weight + fast_exp2(sink * LOG2_E - max);
}
