#pragma once

#include "cpu/formats/iq1.h"

#define IQ1_S_CODING IQ1_CODING

INLINE void IQ1_S_unpack(unpacking *u) {
    words low[8], high[4];
    iq1_codes codes;
    floats factor = read_coded_block(low, u, 8) * 0.125f;
    read_4_words(high, u, 34);
    find_iq1_codes(&codes, low, high, 3);
    ROLLED for (size_t group = 0; group < 8; group++) {
        words bits = high[group / 2] >> group % 2 * 16, shift = iq1_shift(bits, 15);
        u->scales[group] = iq1_scale(factor, bits, 12);
        put_iq1_group(u, group, &codes, (words[]){shift, shift, shift, shift});
    }
}
