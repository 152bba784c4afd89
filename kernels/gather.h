// Copies a sequence's keys and values out of its pages, as [2, heads, length, head_dim].
//
// Each thread moves one unit, which is up to 16 bytes, or one element of FP8. Each page is
// contiguous, and all offsets count units.

// Copies a unit's bits unchanged.
template <typename Unit> struct Moving {
    static INLINE void write(GLOBAL char *out, u64 to, GLOBAL const char *layer, u64 from, float) {
        ((GLOBAL Unit *)out)[to] = ((GLOBAL const Unit *)layer)[from];
    }
};

// Converts one FP8 element to f32, and multiplies it by the cache's scale.
struct Widening {
    static INLINE void write(GLOBAL char *out, u64 to, GLOBAL const char *layer, u64 from, float scale) {
        ((GLOBAL float *)out)[to] = F8E4M3::widen(((GLOBAL const u8 *)layer)[from]) * scale;
    }
};

template <typename Writer>
INLINE void gather(Thread self, UNIFORM GatherParams &p, GLOBAL char *out, GLOBAL const char *layer, GLOBAL const u32 *pages) {
    const u64 index = u64(self.block) * self.count + self.index;
    // `head` counts the key heads and then the value heads, as a page stores them.
    u64 head = index;
    const u64 unit = divmod(head, p.units);
    u64 page_index = p.first_slot + divmod(head, p.length);
    const u64 slot = divmod(page_index, p.page_size);
    if (head >= 2 * p.heads) {
        return;
    }
    const u64 row = p.layer_start + pages[page_index] * p.page_stride + (head * p.page_size + slot) * p.units;
    Writer::write(out, index, layer, row + unit, head < p.heads ? p.key_scale : p.value_scale);
}
