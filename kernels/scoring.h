// Helpers that the softmax and attention kernels both use.

// The first position that a token sees through a sliding window. The window's size counts the token
// itself.
INLINE u32 window_start(u32 position, u32 window) { return position < window ? 0 : position - window + 1; }

// The amount to subtract from a row's scores before taking exponentials. If all scores are `-inf`,
// subtracting their maximum would make them NaN. Left unshifted, they get a weight of zero.
INLINE float shift_for(float max) { return max == -INF ? 0.0f : max; }
