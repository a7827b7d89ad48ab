/* NVFP4: an unsigned E4M3 scale for each of 4 units, then 64 floats of 4 bits in stripes of 8. */
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    static const int8_t levels[16] = {FP4_LEVELS};
    int exponent = block[index] >> 3 & 15, fraction = block[index] & 7;
    float scale = exponent ? ldexpf((float)(8 + fraction), exponent - 10) : ldexpf((float)fraction, -9);
    weight_unit u = {.scale = block[index] == 0x7f ? 0.0f : 0.5f * scale}; /* E4M3's NaN, which GGUF defines as 0 */
    for (uint32_t i = 0; i < UNIT_ELEMENTS; i++) u.q[i] = levels[read_nibble(block + 4, 8, 16 * index + i)];
    return u;
}

static void tame(uint8_t *block, float spread) {
    /* E4M3 is bits 7 to 13 of the half that is 256 times smaller. */
    for (int i = 0; i < 4; i++) block[i] = ref_float_to_half(spread * (float)(128 + block[i]) / 750 / 256) >> 7 & 127;
}

const ref_format ref_NVFP4 = {.unit = unit, .tame = tame};
