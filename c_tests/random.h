// Seeded random operands for the C tests.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

// SplitMix64.
static inline uint64_t draw_u64(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

static inline size_t draw_below(uint64_t *state, size_t limit) {
    return draw_u64(state) % limit;
}

static inline float draw_float(uint64_t *state) {
    return (float) draw_below(state, 1 << 24) / (1 << 23) - 1;
}

// Writes random blocks with an f16 scale at `scale_offset`. It is any finite value if `is_extreme`, and otherwise about 0.02.
static inline void fill_random_blocks(uint64_t *state, uint8_t *out, size_t block_count, size_t block_bytes, size_t scale_offset, int is_extreme) {
    for (size_t i = 0; i < block_count * block_bytes; i++) out[i] = (uint8_t) draw_u64(state);
    for (size_t i = 0; i < block_count; i++) {
        const uint16_t edge_values[] = {0, 1, 0x3ff, 0x7bff};
        const size_t bits = !is_extreme ? 0x2000 + draw_below(state, 0x800) : draw_below(state, 8) ? draw_below(state, 0x7c00) : edge_values[draw_below(state, 4)];
        const uint16_t scale = (uint16_t) (bits | draw_below(state, 2) << 15);
        memcpy(out + i * block_bytes + scale_offset, &scale, 2);
    }
}
