#pragma once

#include "cpu/formats/codes.h"

#define IQ2_S_CODING IQ2_CODING

INLINE void IQ2_S_unpack(unpacking *u) {
    words v[16], tail[4];
    floats factor = read_coded_block(v, u, 16) * 0.125f;
    read_4_words(tail, u, 66);
    set_odd_scales(u->scales, factor, tail + 2, 2);
    ROLLED for (size_t group = 0; group < 8; group++) {
        words q[8], high = tail[group / 4] >> group % 4 * 8 & 255;
        high = high << 8 | high << 20;
        UNROLLED for (size_t side = 0; side < 2; side++) {
            words numbers = byte_pair(v[group], side) | (high >> 2 * side & 0x03000300);
            expand_iq2(q + 2 * side, 4, look_up_codes(iq2_s_codes, 1024, numbers), v[8 + group], side);
        }
        put_32_weights(u, group, q);
    }
}
