// Copies a sequence's keys and values out of its pages, as [2, heads, length, head_dim]. A thread moves one
// `Unit` of up to 16 bytes. The layer is contiguous, and its offsets are in units.

template <typename Unit>
INLINE void gather(Thread self, UNIFORM GatherParams &p, GLOBAL char *out, GLOBAL const char *layer, GLOBAL const u32 *pages) {
    const u64 index = u64(self.block) * self.count + self.index;
    // The heads of keys and of values are numbered together.
    u64 head = index;
    const u64 unit = take_digit(head, p.units);
    u64 page_index = take_digit(head, p.length);
    const u64 slot = take_digit(page_index, p.page_size);
    if (head >= 2 * p.heads) {
        return;
    }
    const u64 row = (u64(pages[page_index]) * 2 * p.heads + head) * p.page_size + slot;
    ((GLOBAL Unit *)out)[index] = ((GLOBAL const Unit *)layer)[p.layer_start + row * p.units + unit];
}
