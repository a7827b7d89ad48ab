#pragma once

#include "cpu/formats/codes.h"

#define IQ2_XXS_CODING IQ2_CODING

INLINE void IQ2_XXS_unpack(unpacking *u) {
    words v[16];
    floats factor = read_coded_block(v, u, 16) * 0.125f;
    ROLLED for (size_t group = 0; group < 8; group++) {
        words q[8], signs = unpack_signs(v[2 * group + 1]);
        u->scales[group] = odd_scale(factor, v[2 * group + 1], 28);
        UNROLLED for (size_t side = 0; side < 2; side++) {
            expand_iq2(q + 2 * side, 4, look_up_codes(iq2_xxs_codes, 256, byte_pair(v[2 * group], side)), signs, side);
        }
        put_32_weights(u, group, q);
    }
}
