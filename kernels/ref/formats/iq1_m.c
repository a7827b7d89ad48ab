/* IQ1_M: 32 code numbers, a nibble for each with three high bits and the sign of its shift, and four times 16 bits:
 * three of scale for each of four units, and a nibble of the block's half. */
#include "ops/codebooks.h"
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    uint16_t half = 0;
    for (int k = 0; k < 4; k++) half |= block[49 + 2 * k] >> 4 << 4 * k;
    uint32_t scale = read_u16(block + 48 + (size_t)index / 4 * 2) >> 3 * (index % 4) & 7;
    weight_unit u = {.scale = ref_half_to_float(half) * (float)(2 * scale + 1) * 0.125f};
    for (size_t eight = 0; eight < 2; eight++) {
        uint32_t g = 2 * index + (uint32_t)eight;
        int nibble = read_nibble(block + 32, 1, g);
        expand_iq1(u.q + 8 * eight, iq1_s_codes[block[g] + 256 * (nibble & 7)], nibble >> 3);
    }
    return u;
}

static void tame(uint8_t *block, float spread) {
    uint16_t half = ref_float_to_half(spread * (float)(block[0] - 128) / 550);
    for (int k = 0; k < 4; k++) block[49 + 2 * k] = (uint8_t)((block[49 + 2 * k] & 15) | half >> 4 * k << 4);
}

const ref_format ref_IQ1_M = {.unit = unit, .tame = tame};
