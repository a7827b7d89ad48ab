/* Q2_0: a half scale, then 64 pairs of bits in order, each 1 above its value. */
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    uint32_t pairs = read_word(block + 2 + (size_t)4 * index);
    weight_unit u = {.scale = read_half(block)};
    for (uint32_t i = 0; i < UNIT_ELEMENTS; i++) u.q[i] = (int8_t)((int)(pairs >> 2 * i & 3) - 1);
    return u;
}

static void tame(uint8_t *block, float spread) {
    write_half(block, spread * (float)(block[0] - 128) / 90);
}

const ref_format ref_Q2_0 = {.unit = unit, .tame = tame};
