/* Q4_K: 16 bytes of scales and minimums, then 256 nibbles in stripes of 32. */
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    weight_unit u = read_k_scales(block, index / 2);
    for (uint32_t i = 0; i < UNIT_ELEMENTS; i++) u.q[i] = (int8_t)read_nibble(block + 16, 32, 16 * index + i);
    return u;
}

static void tame(uint8_t *block, float spread) {
    float scale = spread * (float)(128 + block[0]) / 65000;
    write_half(block, scale);
    write_half(block + 2, 7.5f * scale);
}

const ref_format ref_Q4_K = {.unit = unit, .has_minimum = true, .tame = tame};
