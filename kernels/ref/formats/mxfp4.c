/* MXFP4: a byte that is a power of two's exponent, 127 above its value, then 32 floats of 4 bits.
 * The byte 0xff is no NaN in GGUF: the gguf package writes it, with zeros, for a block of weights near 2^-126. */
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    static const int8_t levels[16] = {FP4_LEVELS};
    weight_unit u = {.scale = ldexpf(0.5f, block[0] - 127)};
    for (uint32_t i = 0; i < UNIT_ELEMENTS; i++) u.q[i] = levels[read_nibble(block + 1, 16, 16 * index + i)];
    return u;
}

static void tame(uint8_t *block, float spread) {
    block[0] = (uint8_t)(124 + ilogbf(spread) + block[0] % 3);
}

const ref_format ref_MXFP4 = {.unit = unit, .tame = tame};
