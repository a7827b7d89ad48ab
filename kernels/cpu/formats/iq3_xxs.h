#pragma once

#include "cpu/formats/codes.h"

#define IQ3_XXS_CODING ((byte_coding){.largest = 126, .offset = 64})

INLINE void IQ3_XXS_unpack(unpacking *u) {
    static const uint8_t levels[16] = {IQ3_XXS_LEVELS};
    words v[24];
    floats factor = read_coded_block(v, u, 24) * 0.25f;
    ROLLED for (size_t group = 0; group < 8; group++) {
        words q[8], signs = unpack_signs(v[16 + group]);
        u->scales[group] = odd_scale(factor, v[16 + group], 28);
        UNROLLED for (size_t i = 0; i < 4; i++) {
            words codes = look_up_codes(iq3_xxs_codes, 256, byte_pair(v[2 * group + i / 2], i % 2));
            expand_iq3(q, i / 2 * 4 + i % 2, codes, signs, levels, IQ3_XXS_CODING);
        }
        put_32_weights(u, group, q);
    }
}
