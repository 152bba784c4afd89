// What the softmax and attention kernels share.

// The first position that a token sees through a window that counts the token itself.
INLINE u32 window_start(u32 position, u32 window) { return position < window ? 0 : position - window + 1; }

// Shifting scores of `-inf` by their maximum would make them NaN. Unshifted, they weigh nothing.
INLINE float shift_for(float max) { return max == -INFINITE ? 0.0f : max; }
