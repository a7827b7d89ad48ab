/* How a file in formats/ describes its block format. */
#pragma once

#include "ref/ref.h"

typedef struct {
    int8_t q[UNIT_ELEMENTS];
    float scale, minimum;
} weight_unit;

typedef struct {
    /* A quantised format has `unit`, for unit `index` of one block. A float format has `element`. */
    weight_unit (*unit)(const uint8_t *block, uint32_t index);
    float (*element)(const uint8_t *block);
    bool has_minimum;
    /* Writes one block. NULL except in the KV cache's formats. */
    void (*encode)(uint8_t *block, const float *in);
    /* Turns a block of random bytes into a valid one, whose values spread by about `spread`. */
    void (*tame)(uint8_t *block, float spread);
} ref_format;

/* clang-format off */
#define REF_FORMATS(X) \
    X(F32) X(F16) X(BF16) X(Q8_0) X(Q2_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) \
    X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(IQ4_XS) X(MXFP4) X(NVFP4)
/* clang-format on */

#define DECLARE_FORMAT(name) extern const ref_format ref_##name;
REF_FORMATS(DECLARE_FORMAT)

static inline uint16_t read_u16(const uint8_t *at) {
    return (uint16_t)(at[0] | at[1] << 8);
}

static inline float read_half(const uint8_t *at) {
    return ref_half_to_float(read_u16(at));
}

static inline uint32_t read_word(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

static inline void write_half(uint8_t *at, float value) {
    uint16_t half = ref_float_to_half(value);
    memcpy(at, &half, sizeof half);
}

/* Nibble i, where each `stripe` bytes hold `stripe` low nibbles and then `stripe` high ones. */
static inline int read_nibble(const uint8_t *bytes, uint32_t stripe, uint32_t i) {
    return bytes[stripe * (i / (2 * stripe)) + i % stripe] >> 4 * (i / stripe % 2) & 15;
}

/* Pair of bits i, where each 32 bytes hold four stripes of 32 pairs. */
static inline int read_bit_pair(const uint8_t *bytes, uint32_t i) {
    return bytes[32 * (i / 128) + i % 32] >> 2 * (i / 32 % 4) & 3;
}

/* Eight weights from one IQ1 code, in eighths: -1, 0 or 1, shifted up or down by an eighth. */
static inline void expand_iq1(int8_t *q, uint32_t code, bool shifts_down) {
    for (uint32_t i = 0; i < 8; i++) {
        int level = (int)(code >> (i % 4 * 4 + i / 4 * 2) & 3) - 1;
        q[i] = (int8_t)(8 * level + (shifts_down ? -1 : 1));
    }
}

/* Eight weights from one IQ2 code, or four from each of two IQ3 codes. A set bit of `signs` negates its weight. */
static inline void expand_iq2(int8_t *q, const int8_t *levels, uint32_t code, uint32_t signs) {
    for (uint32_t i = 0; i < 8; i++) {
        q[i] = (int8_t)(levels[code >> (i % 4 * 4 + i / 4 * 2) & 3] * (signs >> i & 1 ? -1 : 1));
    }
}

static inline void expand_iq3(int8_t *q, const int8_t *levels, uint32_t first, uint32_t second, uint32_t signs) {
    for (uint32_t i = 0; i < 8; i++) {
        q[i] = (int8_t)(levels[(first | second << 16) >> 4 * i & 7] * (signs >> i & 1 ? -1 : 1));
    }
}

/* Q4_K and Q5_K start alike: two halves, then a 6-bit scale and minimum for each group of 32. */
static inline weight_unit read_k_scales(const uint8_t *block, uint32_t group) {
    const uint8_t *b = block + group;
    int scale = group < 4 ? b[4] & 63 : (b[8] & 15) + 16 * (b[0] >> 6);
    int minimum = group < 4 ? b[8] & 63 : (b[8] >> 4) + 16 * (b[4] >> 6);
    return (weight_unit){.scale = read_half(block) * (float)scale, .minimum = read_half(block + 2) * (float)minimum};
}
