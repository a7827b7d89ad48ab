/* Q8_0: a half scale, then 32 signed bytes. */
#include "ref/format.h"

static weight_unit unit(const uint8_t *block, uint32_t index) {
    weight_unit u = {.scale = read_half(block)};
    memcpy(u.q, block + 2 + (size_t)index * UNIT_ELEMENTS, UNIT_ELEMENTS);
    return u;
}

static void encode(uint8_t *block, const float *in) {
    float peak = quantise_peak(in);
    write_half(block, quantise_step(peak));
    for (int i = 0; i < 32; i++) block[2 + i] = (uint8_t)lrintf(in[i] * quantise_factor(peak));
}

static void tame(uint8_t *block, float spread) {
    write_half(block, spread * (float)(128 + block[0]) / 19000);
}

const ref_format ref_Q8_0 = {.unit = unit, .encode = encode, .tame = tame};
