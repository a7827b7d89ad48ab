/* IQ1_S: a half, 32 code numbers, and 16 bits for each group of 32: three high bits for each of its numbers, three of
 * scale, and the sign of its shift. */
#include "ops/codebooks.h"
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    uint32_t bits = read_u16(block + 34 + (size_t)index / 2 * 2);
    weight_unit u = {.scale = read_half(block) * (float)(2 * (bits >> 12 & 7) + 1) * 0.125f};
    for (size_t eight = 0; eight < 2; eight++) {
        size_t g = 2 * (size_t)index + eight;
        expand_iq1(u.q + 8 * eight, iq1_s_codes[block[2 + g] + 256 * (bits >> 3 * (g % 4) & 7)], bits >> 15);
    }
    return u;
}

static void tame(uint8_t *block, float spread) {
    write_half(block, spread * (float)(block[0] - 128) / 550);
}

const ref_format ref_IQ1_S = {.unit = unit, .tame = tame};
