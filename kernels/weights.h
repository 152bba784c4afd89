// Turns logits into ranks and integer weights, bit for bit as src/ops/random_sample/selection.rs
// defines them. No product here feeds a sum, so a compiler that fuses the two cannot change a
// result.

#define NAN_ORDER 0xffffffffu
#define NEGATIVE_INFINITY_ORDER 0x007fffffu
#define POSITIVE_INFINITY_ORDER 0xff800000u
#define LAST_RANK ((u64(1) << 56) - 1)

// Maps a logit to its order, the radix sort key of a float: an integer that rises with it. The two
// zeros have the same order, and NaN has the highest, so that taking a maximum finds any NaN.
INLINE u32 order_of(float logit) {
    const u32 bits = float_as_uint(logit);
    const u32 magnitude = bits & 0x7fffffffu;
    if (magnitude > 0x7f800000u) {
        return NAN_ORDER;
    }
    return bits > 0x80000000u ? ~bits : magnitude | 0x80000000u;
}

// The inverse of `order_of`.
INLINE float logit_of(u32 order) { return uint_as_float(order >= 0x80000000u ? order & 0x7fffffffu : ~order); }

// A token's rank is an integer that rises from the best token to the worst. Higher logits come
// first, and equal logits go by index:
//
//   [ 0: 8 bits | ~order: 32 bits | token: 24 bits ]
INLINE u64 rank_of(u32 order, u32 token) { return u64(~order) << 24 | token; }

// The constants that turn a row's logits into levels. See `level_of`.
struct LogitScaler {
    float prescale;
    float negated_shift;
    float scale;
};

INLINE LogitScaler make_scaler(GLOBAL const RowSelection &selection) {
    const float max = logit_of(selection.max_order);
    const float shift = max * selection.prescale;
    // If the prescaled maximum is infinite, the logits are not prescaled.
    if (shift == INF || shift == -INF) {
        return LogitScaler{1.0f, -max, selection.scale};
    }
    return LogitScaler{selection.prescale, -shift, selection.scale};
}

INLINE float level_of(LogitScaler scaler, float logit) {
    return fma(logit, scaler.prescale, scaler.negated_shift) * scaler.scale;
}

// Approximates 2^r for `r` from -0.5 to 0.5.
INLINE float exp2_of_fraction(float r) {
    float p = fma(EXP2_C5, r, EXP2_C4);
    p = fma(p, r, EXP2_C3);
    p = fma(p, r, EXP2_C2);
    p = fma(p, r, EXP2_C1);
    return fma(p, r, 1.0f);
}

// Returns 2^level, a token's odds: its probability relative to the best token's.
INLINE float odds_of(float level) {
    // Adding BIASED_ROUNDER rounds `x` to an integer, and leaves the exponent field of 2 to that
    // power in the low bits. The CPU rounds by the same sum, and ties must go the same way.
    const float x = fmax(LOWEST_LEVEL, level);
    const float rounded = x + BIASED_ROUNDER;
    return exp2_of_fraction(x - (rounded - BIASED_ROUNDER)) * uint_as_float(float_as_uint(rounded) << 23);
}

INLINE u64 weight_of_odds(float odds) { return u64(rint(odds * float(u64(1) << 40))); }
INLINE u64 weight_of(float level) { return weight_of_odds(odds_of(level)); }

// Returns `mass * fraction / 2^32`, rounded up. The result is at least 1, so that a draw never
// falls on a token without weight.
INLINE u64 fraction_of(u64 fraction, u64 mass) {
    const u64 result = (mass >> 32) * fraction + (((mass & 0xffffffffu) * fraction + 0xffffffffu) >> 32);
    return result == 0 ? 1 : result;
}
