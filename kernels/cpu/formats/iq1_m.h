#pragma once

#include "cpu/formats/iq1.h"

#define IQ1_M_CODING IQ1_CODING

INLINE void IQ1_M_unpack(unpacking *u) {
    words low[8], high[4], tail[4];
    iq1_codes codes;
    read_8_words(low, u, 0);
    read_4_words(high, u, 32);
    read_4_words(tail, u, 40);
    words half = (tail[2] >> 12 & 15) | (tail[2] >> 24 & 0xf0) | (tail[3] >> 4 & 0xf00) | (tail[3] >> 16 & 0xf000);
    floats factor = low_halves(half) * 0.125f;
    UNROLLED for (uint32_t i = 0; i < 16; i++) {
        u->scales[i] = iq1_scale(factor, tail[2 + i / 8], i / 4 % 2 * 16 + i % 4 * 3);
    }
    find_iq1_codes(&codes, low, high, 4);
    ROLLED for (size_t group = 0; group < 8; group++) {
        words bits = high[group / 2] >> group % 2 * 16, shifts[4];
        UNROLLED for (uint32_t code = 0; code < 4; code++) shifts[code] = iq1_shift(bits, 4 * code + 3);
        put_iq1_group(u, group, &codes, shifts);
    }
}
