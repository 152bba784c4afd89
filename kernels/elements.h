// Element types, and loads and stores of a few adjacent elements of a row.
//
// Buffers arrive as bytes, and are 16-byte aligned. Half types are handled as bits, so bf16 needs no
// support from the hardware or the compiler.

#define INFINITE float_from_bits(0x7f800000u)

struct F32 {
    typedef u32 Bits;
    static INLINE float widen(u32 bits) { return float_from_bits(bits); }
    static INLINE u32 round(float value) { return bits_of_float(value); }
};

struct F16 {
    typedef u16 Bits;
    static INLINE float widen(u32 bits) { return float_from_half(u16(bits)); }
    static INLINE u32 round(float value) { return half_of_float(value); }
};

struct BF16 {
    typedef u16 Bits;
    static INLINE float widen(u32 bits) { return float_from_bits(bits << 16); }
    static INLINE u32 round(float value) {
        const u32 bits = bits_of_float(value);
        // Rounding could carry a NaN's payload into its sign, or cut it down to infinity.
        return value != value ? 0x7fffu : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    }
};

// Only a cache has this type. src/simd/e4m3.rs draws it, and takes the same steps.
struct F8E4M3 {
    typedef u8 Bits;
    static INLINE float widen(u32 bits) {
        // As f16 the fields give 1/256 of the value. Only a NaN carries into the top bit of that exponent.
        const u32 fields = (bits & 0x7fu) << 7;
        return 256.0f * float_from_half(u16((bits & 0x80u) << 8 | fields | ((fields + 0x80u) & 0x4000u)));
    }
    static INLINE u32 round(float value) {
        const u32 sign = bits_of_float(value) >> 24 & 0x80u, size = bits_of_float(value) & 0x7fffffffu;
        const u32 LARGEST = 0x43e00000u, SMALLEST_NORMAL = 0x3c800000u;
        const u32 bits = size < LARGEST ? size : LARGEST;
        const u32 normal = ((bits + 0x7ffffu + (bits >> 20 & 1u)) >> 20) - ((127u - 7u) << 3);
        const u32 subnormal = bits_of_float(float_from_bits(bits) + 16384.0f) & 0xffu;
        return value != value ? 0x7fu : sign | (bits < SMALLEST_NORMAL ? subnormal : normal);
    }
};

// Takes the last digit, in base `base`, off `index`. GPUs divide 64-bit integers in software, and
// nearly every index fits 32 bits.
INLINE u64 take_digit(LOCAL u64 &index, u64 base) {
    const u64 whole = index;
    index = ((whole | base) >> 32) == 0 ? u64(u32(whole) / u32(base)) : whole / base;
    return whole - index * base;
}

// Where a row lies in its buffer, in elements.
struct Row {
    u64 start;
    u64 stride;
    u64 len;

    static INLINE Row of(u64 start, u64 stride, u64 len) { return Row{start, stride, len}; }
};

// A row that has a stride of 1, starts at a multiple of 16 bytes and holds whole packs. The host has checked
// that once for all rows, so its loads and stores test nothing, not even the row's end.
struct DenseRow {
    u64 start;

    static INLINE DenseRow of(u64 start, u64, u64) { return DenseRow{start}; }
};

INLINE Row part_of(Row row, u64 start, u64 len) { return Row{row.start + start * row.stride, row.stride, len}; }
INLINE DenseRow part_of(DenseRow row, u64 start, u64) { return DenseRow{row.start + start}; }

// Elements that one thread holds. Which thread holds which never depends on a row's alignment or
// stride, so neither does the order of a sum.
template <int N> struct Pack {
    float values[N];
};

// A pack as it lies in memory. A load need not have arrived until its bits are widened, so a thread that
// widens later can keep several in flight.
template <typename T, int N> struct Packed {
    enum { SIZE = sizeof(typename T::Bits), BYTES = N * SIZE };
    static_assert(BYTES == 2 || BYTES == 4 || BYTES == 8 || BYTES % 16 == 0, "no aligned load or store has this size");
    enum { WORDS = (BYTES + 3) / 4 };
    u32 words[WORDS];
};

template <typename T, int N> INLINE u32 bits_at(Packed<T, N> packed, int index) {
    const int SIZE = Packed<T, N>::SIZE;
    return packed.words[index * SIZE / 4] >> (index * SIZE % 4 * 8);
}

// The element is still zero.
template <typename T, int N> INLINE void set_bits(LOCAL Packed<T, N> &packed, int index, u32 bits) {
    const int SIZE = Packed<T, N>::SIZE;
    packed.words[index * SIZE / 4] |= bits << (index * SIZE % 4 * 8);
}

template <typename T, int N> INLINE Pack<N> widened(Packed<T, N> packed) {
    Pack<N> pack;
    UNROLL for (int i = 0; i < N; i++) {
        pack.values[i] = T::widen(bits_at(packed, i));
    }
    return pack;
}

template <typename T, int N> INLINE Packed<T, N> rounded(T, Pack<N> pack) {
    Packed<T, N> packed = {};
    UNROLL for (int i = 0; i < N; i++) {
        set_bits(packed, i, T::round(pack.values[i]));
    }
    return packed;
}

#ifdef ROUNDS_BF16_PAIRS
// One instruction gives the bits for which `BF16::round` takes about ten.
template <int N> INLINE Packed<BF16, N> rounded(BF16, Pack<N> pack) {
    Packed<BF16, N> packed;
    UNROLL for (int i = 0; i < N; i += 2) {
        packed.words[i / 2] = bf16_pair(pack.values[i], pack.values[i + 1]);
    }
    return packed;
}
#endif

// What a cache of a type stores for a pack. FP8 is scaled, and finite values stay finite in f16.
template <int N> INLINE Packed<F32, N> for_cache(F32, Pack<N> pack, float) { return rounded(F32(), pack); }
template <int N> INLINE Packed<BF16, N> for_cache(BF16, Pack<N> pack, float) { return rounded(BF16(), pack); }

template <int N> INLINE Packed<F16, N> for_cache(F16, Pack<N> pack, float) {
    const u32 LARGEST = 0x477fe000u;
    UNROLL for (int i = 0; i < N; i++) {
        const u32 bits = bits_of_float(pack.values[i]), size = bits & 0x7fffffffu;
        if (size > LARGEST && size < bits_of_float(INFINITE)) {
            pack.values[i] = float_from_bits(bits - size + LARGEST);
        }
    }
    return rounded(F16(), pack);
}

template <int N> INLINE Packed<F8E4M3, N> for_cache(F8E4M3, Pack<N> pack, float scale) {
    UNROLL for (int i = 0; i < N; i++) {
        pack.values[i] /= scale;
    }
    return rounded(F8E4M3(), pack);
}

// ---- Loads and stores of the elements from `at` to `at + N`, where `at` is a multiple of `N`.

template <typename T, int N> INLINE Packed<T, N> load_packed(GLOBAL const char *buffer, DenseRow row, u64 at, float) {
    const int BYTES = Packed<T, N>::BYTES;
    GLOBAL const char *from = buffer + (row.start + at) * Packed<T, N>::SIZE;
    Packed<T, N> packed;
    if (BYTES == 2) {
        packed.words[0] = *(GLOBAL const u16 *)from;
    }
    if (BYTES == 4) {
        packed.words[0] = *(GLOBAL const u32 *)from;
    }
    if (BYTES == 8) {
        const uint2 loaded = *(GLOBAL const uint2 *)from;
        packed.words[0] = loaded.x, packed.words[Packed<T, N>::WORDS - 1] = loaded.y;
    }
    UNROLL for (int i = 0; i < BYTES / 16; i++) {
        const uint4 loaded = ((GLOBAL const uint4 *)from)[i];
        packed.words[4 * i] = loaded.x, packed.words[4 * i + 1] = loaded.y;
        packed.words[4 * i + 2] = loaded.z, packed.words[4 * i + 3] = loaded.w;
    }
    return packed;
}

template <typename T, int N> INLINE void store_packed(GLOBAL char *buffer, DenseRow row, u64 at, Packed<T, N> packed) {
    const int BYTES = Packed<T, N>::BYTES;
    static_assert(BYTES == 8 || BYTES % 16 == 0, "a smaller pack needs a store of its own");
    GLOBAL char *to = buffer + (row.start + at) * Packed<T, N>::SIZE;
    if (BYTES == 8) {
        *(GLOBAL u64 *)to = u64(packed.words[1]) << 32 | packed.words[0];
    }
    UNROLL for (int i = 0; i < BYTES / 16; i++) {
        ((GLOBAL uint4 *)to)[i] = four_words(packed.words[4 * i], packed.words[4 * i + 1], packed.words[4 * i + 2], packed.words[4 * i + 3]);
    }
}

template <typename T> INLINE bool is_wide(Row row, u64 at, int count) {
    return row.stride == 1 && row.start * sizeof(typename T::Bits) % 16 == 0 && at + count <= row.len;
}

template <typename T> INLINE u32 load_bits(GLOBAL const char *buffer, Row row, u64 at) {
    return ((GLOBAL const typename T::Bits *)buffer)[row.start + at * row.stride];
}

template <typename T> INLINE float load_one(GLOBAL const char *buffer, Row row, u64 at) {
    return T::widen(load_bits<T>(buffer, row, at));
}

// Nothing past the row's end is read: those elements are `fill`.
template <typename T, int N> INLINE Packed<T, N> load_packed(GLOBAL const char *buffer, Row row, u64 at, float fill) {
    if (is_wide<T>(row, at, N)) {
        return load_packed<T, N>(buffer, DenseRow{row.start}, at, fill);
    }
    Packed<T, N> packed = {};
    UNROLL for (int i = 0; i < N; i++) {
        set_bits(packed, i, at + i < row.len ? load_bits<T>(buffer, row, at + i) : T::round(fill));
    }
    return packed;
}

// Nothing past the row's end is written.
template <typename T, int N> INLINE void store_packed(GLOBAL char *buffer, Row row, u64 at, Packed<T, N> packed) {
    typedef typename T::Bits Bits;
    if (is_wide<T>(row, at, N)) {
        store_packed(buffer, DenseRow{row.start}, at, packed);
        return;
    }
    UNROLL for (int i = 0; i < N; i++) {
        if (at + i < row.len) {
            ((GLOBAL Bits *)buffer)[row.start + (at + i) * row.stride] = Bits(bits_at(packed, i));
        }
    }
}

template <typename T, int N, typename R> INLINE Pack<N> load_pack(GLOBAL const char *buffer, R row, u64 at, float fill) {
    return widened(load_packed<T, N>(buffer, row, at, fill));
}

template <typename T, int N, typename R> INLINE void store_pack(GLOBAL char *buffer, R row, u64 at, Pack<N> pack) {
    store_packed(buffer, row, at, rounded(T(), pack));
}

// ---- Formats that are known only as the kernel runs.

static_assert(FORMATS == 3, "WITH_FORMAT lacks a format");

// Runs a statement with `T` as the element type of `format`.
#define WITH_FORMAT(format, T, ...)                                                               \
    if (format == FORMAT_F32) {                                                                   \
        typedef F32 T;                                                                            \
        __VA_ARGS__;                                                                              \
    } else if (format == FORMAT_F16) {                                                            \
        typedef F16 T;                                                                            \
        __VA_ARGS__;                                                                              \
    } else if (format == FORMAT_BF16) {                                                           \
        typedef BF16 T;                                                                           \
        __VA_ARGS__;                                                                              \
    }

INLINE Pack<PACK> load_any(u64 format, GLOBAL const char *buffer, Row row, u64 at) {
    Pack<PACK> pack = {};
    WITH_FORMAT(format, T, pack = load_pack<T, PACK>(buffer, row, at, 0.0f))
    return pack;
}

INLINE void store_one(u64 format, GLOBAL char *buffer, u64 at, float value) {
    WITH_FORMAT(format, T, ((GLOBAL T::Bits *)buffer)[at] = T::Bits(T::round(value)))
}
