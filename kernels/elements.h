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
};

// Elements that one thread holds. Which thread holds which never depends on a row's alignment or
// stride, so neither does the order of a sum.
template <int N> struct Pack {
    float values[N];
};

template <typename T> INLINE bool is_wide(Row row, u64 at, int count) {
    return row.stride == 1 && row.start * sizeof(typename T::Bits) % 16 == 0 && at + count <= row.len;
}

template <typename T> INLINE float load_one(GLOBAL const char *buffer, Row row, u64 at) {
    return T::widen(((GLOBAL const typename T::Bits *)buffer)[row.start + at * row.stride]);
}

// A pack as it lies in memory. A load need not have arrived until its bits are widened, so a thread that
// widens later can keep several in flight.
template <typename T, int N> struct Packed {
    u32 words[N * sizeof(typename T::Bits) / 4];
};

// Elements `at` to `at + N`, of 4 to 64 bytes in all. `at` is a multiple of `N`. Nothing past the
// row's end is read: those elements are `fill`.
template <typename T, int N>
INLINE Packed<T, N> load_packed(GLOBAL const char *buffer, Row row, u64 at, float fill) {
    typedef typename T::Bits Bits;
    const int SIZE = int(sizeof(Bits));
    Packed<T, N> packed = {};
    if (is_wide<T>(row, at, N)) {
        GLOBAL const char *from = buffer + (row.start + at) * SIZE;
        if (N * SIZE == 4) {
            packed.words[0] = *(GLOBAL const u32 *)from;
        }
        if (N * SIZE == 8) {
            const uint2 loaded = *(GLOBAL const uint2 *)from;
            packed.words[0] = loaded.x, packed.words[N * SIZE / 4 - 1] = loaded.y;
        }
        UNROLL for (int i = 0; i < N * SIZE / 16; i++) {
            const uint4 loaded = ((GLOBAL const uint4 *)from)[i];
            packed.words[4 * i] = loaded.x, packed.words[4 * i + 1] = loaded.y;
            packed.words[4 * i + 2] = loaded.z, packed.words[4 * i + 3] = loaded.w;
        }
    } else {
        GLOBAL const Bits *elements = (GLOBAL const Bits *)buffer + row.start;
        UNROLL for (int i = 0; i < N; i++) {
            const u32 bits = at + i < row.len ? u32(elements[(at + i) * row.stride]) : T::round(fill);
            packed.words[i * SIZE / 4] |= bits << (i * SIZE % 4 * 8);
        }
    }
    return packed;
}

template <typename T, int N> INLINE Pack<N> widened(Packed<T, N> packed) {
    const int SIZE = int(sizeof(typename T::Bits));
    Pack<N> pack;
    UNROLL for (int i = 0; i < N; i++) {
        pack.values[i] = T::widen(packed.words[i * SIZE / 4] >> (i * SIZE % 4 * 8));
    }
    return pack;
}

template <typename T, int N> INLINE Pack<N> load_pack(GLOBAL const char *buffer, Row row, u64 at, float fill) {
    return widened(load_packed<T, N>(buffer, row, at, fill));
}

// The inverse of `load_pack`, for 16 or 32 bytes. Nothing past the row's end is written.
template <typename T, int N> INLINE void store_pack(GLOBAL char *buffer, Row row, u64 at, Pack<N> pack) {
    typedef typename T::Bits Bits;
    const int SIZE = int(sizeof(Bits));
    if (is_wide<T>(row, at, N)) {
        u32 words[8] = {0, 0, 0, 0, 0, 0, 0, 0};
        UNROLL for (int i = 0; i < N; i++) {
            words[i * SIZE / 4] |= T::round(pack.values[i]) << (i * SIZE % 4 * 8);
        }
        GLOBAL uint4 *to = (GLOBAL uint4 *)(buffer + (row.start + at) * SIZE);
        UNROLL for (int i = 0; i < N * SIZE / 16; i++) {
            to[i] = four_words(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
        }
    } else {
        UNROLL for (int i = 0; i < N; i++) {
            if (at + i < row.len) {
                ((GLOBAL Bits *)buffer)[row.start + (at + i) * row.stride] = Bits(T::round(pack.values[i]));
            }
        }
    }
}

// A load and a store for a format that is known only as the kernel runs.
INLINE Pack<PACK> load_any(u64 format, GLOBAL const char *buffer, Row row, u64 at) {
    if (format == FORMAT_F32) {
        return load_pack<F32, PACK>(buffer, row, at, 0.0f);
    }
    return format == FORMAT_F16 ? load_pack<F16, PACK>(buffer, row, at, 0.0f) : load_pack<BF16, PACK>(buffer, row, at, 0.0f);
}

INLINE void store_one(u64 format, GLOBAL char *buffer, u64 at, float value) {
    if (format == FORMAT_F32) {
        ((GLOBAL float *)buffer)[at] = value;
    } else {
        ((GLOBAL u16 *)buffer)[at] = u16(format == FORMAT_F16 ? F16::round(value) : BF16::round(value));
    }
}
