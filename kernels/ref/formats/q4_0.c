/* Q4_0: a half scale, then 32 nibbles, each 8 above its value. */
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    weight_unit u = {.scale = read_half(block)};
    for (uint32_t i = 0; i < UNIT_ELEMENTS; i++) u.q[i] = (int8_t)(read_nibble(block + 2, 16, 16 * index + i) - 8);
    return u;
}

/* The first value of largest magnitude becomes -8, the one level that has no mirror. */
static void encode(uint8_t *block, const float *in) {
    float extreme = 0;
    for (int i = 0; i < 32; i++) extreme = magnitude_bits(in[i]) > magnitude_bits(extreme) ? in[i] : extreme;
    float factor = fabsf(extreme) > 1e-30f ? -8.0f / extreme : 0.0f;
    write_half(block, extreme / -8.0f);
    memset(block + 2, 0, 16);
    for (int i = 0; i < 32; i++) {
        long level = lrintf(in[i] * factor) + 8;
        block[2 + i % 16] |= (uint8_t)((MIN(level, 15) & 15) << 4 * (i / 16));
    }
}

static void tame(uint8_t *block, float spread) {
    write_half(block, spread * (float)(block[0] - 128) / 340);
}

const ref_format ref_Q4_0 = {.unit = unit, .encode = encode, .tame = tame};
