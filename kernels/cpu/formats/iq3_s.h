#pragma once

#include "cpu/formats/codes.h"

#define IQ3_S_CODING ((byte_coding){.largest = 31, .offset = 16})

INLINE void IQ3_S_unpack(unpacking *u) {
    static const uint8_t levels[16] = {IQ3_S_LEVELS};
    words v[27];
    floats factor = read_coded_block(v, u, 24);
    read_4_words(v + 23, u, 94);
    set_odd_scales(u->scales, factor, v + 26, 1);
    ROLLED for (size_t group = 0; group < 8; group++) {
        words q[8], ninths = v[16 + group / 4] >> group % 4 * 8 & 255;
        ninths = ninths << 8 | ninths << 22;
        UNROLLED for (size_t i = 0; i < 4; i++) {
            size_t k = i / 2 * 4 + i % 2;
            words numbers = byte_pair(v[2 * group + i / 2], i % 2) | (ninths >> k & 0x01000100);
            expand_iq3(q, k, look_up_codes(iq3_s_codes, 512, numbers), v[18 + group], levels, IQ3_S_CODING);
        }
        put_32_weights(u, group, q);
    }
}
