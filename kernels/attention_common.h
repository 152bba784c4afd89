// What the plain attention kernel and the one on tensor cores share.

// A sequence's page numbers, by their index in it. The table lists only those that a window has not freed.
INLINE GLOBAL const u32 *pages_of(GLOBAL const u32 *table, u32 origins_at, u32 sequence) {
    return table + int(table[origins_at + sequence]);
}

// The sum of a row's weights, with that of its head's sink. Weights are relative to the row's highest score.
INLINE float with_sink(UNIFORM Finish &finish, GLOBAL const char *sinks, u32 head, float weight, float max) {
    if (finish.has_sinks == 0) {
        return weight;
    }
    const float BINARY_LOG_OF_E = 1.44269504f;
    float sink = 0.0f;
    WITH_FORMAT(finish.sink_format, T, sink = load_one<T>(sinks, Row{finish.sink_start, finish.sink_stride, 0}, head))
    return weight + hardware_exp2(sink * BINARY_LOG_OF_E - max);
}
