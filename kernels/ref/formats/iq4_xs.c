/* IQ4_XS: a half, the high bits and then the nibbles of 8 scales, and 8 stripes of IQ4_NL's nibbles. */
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    static const int8_t levels[16] = {IQ4_LEVELS};
    uint32_t group = index / 2;
    int scale = read_nibble(block + 4, 1, group) + 16 * (block[2 + group / 4] >> 2 * (group % 4) & 3) - 32;
    weight_unit u = {.scale = read_half(block) * (float)scale};
    for (uint32_t i = 0; i < UNIT_ELEMENTS; i++) u.q[i] = levels[read_nibble(block + 8, 16, 16 * index + i)];
    return u;
}

static void tame(uint8_t *block, float spread) {
    write_half(block, spread * (float)(block[0] - 128) / 92000);
}

const ref_format ref_IQ4_XS = {.unit = unit, .tame = tame};
