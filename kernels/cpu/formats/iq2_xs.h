#pragma once

#include "cpu/formats/codes.h"

#define IQ2_XS_CODING IQ2_CODING

INLINE void IQ2_XS_unpack(unpacking *u) {
    words v[16], tail[4];
    floats factor = read_coded_block(v, u, 16) * 0.125f;
    read_4_words(tail, u, 58);
    set_odd_scales(u->scales, factor, tail + 2, 2);
    ROLLED for (size_t group = 0; group < 8; group++) {
        const words *units = v + 2 * group;
        words q[8], signs = complete_sign_bytes((units[0] >> 9 & 0x007f007f) | (units[1] >> 1 & 0x7f007f00));
        UNROLLED for (size_t i = 0; i < 2; i++) {
            expand_iq2(q + 4 * i, 2, look_up_codes(iq2_xs_codes, 512, units[i] & 0x01ff01ff), signs, i);
        }
        put_32_weights(u, group, q);
    }
}
