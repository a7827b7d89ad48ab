/* Q6_K: 256 nibbles in stripes of 64, their two high bits, a signed byte of scale for each unit, and a half. */
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    weight_unit u = {.scale = read_half(block + 208) * (float)(int8_t)block[192 + index]};
    for (uint32_t i = 16 * index; i < 16 * index + UNIT_ELEMENTS; i++) {
        u.q[i % 16] = (int8_t)(read_nibble(block, 64, i) + 16 * read_bit_pair(block + 128, i) - 32);
    }
    return u;
}

static void tame(uint8_t *block, float spread) {
    write_half(block + 208, spread * (float)(128 + block[208]) / 350000);
}

const ref_format ref_Q6_K = {.unit = unit, .tame = tame};
