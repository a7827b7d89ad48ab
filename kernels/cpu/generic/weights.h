/* What is spelt alike in both instruction sets, given the first lines of a vector.h; and what a format's
 * `NAME_unpack(tile, part)` returns for one vector's worth of a tile's 16 lanes. */
#pragma once

/* The compiler's own vectors, for their operators. It folds what it can of them into constants. */
typedef uint32_t words __attribute__((vector_size(sizeof(ints))));
typedef int32_t signed_words __attribute__((vector_size(sizeof(ints))));
typedef uint8_t byte_vector __attribute__((vector_size(sizeof(ints))));

#define floats_load INTRINSIC(loadu_ps)
#define floats_store INTRINSIC(storeu_ps)
#define floats_splat INTRINSIC(set1_ps)
#define floats_fma INTRINSIC(fmadd_ps)
#define floats_fnma INTRINSIC(fnmadd_ps)

#define EACH_BYTE 0x01010101u

/* How large the bytes of `q` get, which tells AVX2 how many products fit a 16-bit sum. */
typedef enum { BYTES_BELOW_32, BYTES_BELOW_64, BYTES_BELOW_128, BYTES_FULL } byte_range;

/* Constants of a format, which the compiler folds away. */
typedef struct {
    byte_range range;
    int offset_log2; /* the weights are q - (1 << offset_log2); or 0 for none */
    bool has_minimum;
} byte_coding;

/* The one coding with a minimum, and that of signed bytes after `^ SIGNED_FLIP`. */
#define WITH_MINIMUM ((byte_coding){.range = BYTES_BELOW_32, .has_minimum = true})
#define SIGNED_BYTES ((byte_coding){BYTES_FULL, SIGNED_FLIP ? 7 : 0})

typedef struct {
    byte_coding coding;
    floats scale, minimum;
    words q[4]; /* as in packed_tile */
} unpacked_weights;

INLINE words load_words(const void *at) {
    words v;
    memcpy(&v, at, sizeof v);
    return v;
}

INLINE floats words_to_floats(words v) {
    return INTRINSIC(cvtepi32_ps)((ints)v);
}

/* The unit of the tile that each lane holds: see unit_lane. Unit u is in group u / 2. */
INLINE words lane_units(int part) {
    static const uint32_t units[LANES] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return load_words(units + (size_t)part * VECTOR_LANES);
}

/* Within each 128 bits, word j of v[i] becomes word i of v[j]. That takes 64 consecutive bytes in each v[i] to the
 * order of packed_tile. */
INLINE void transpose_words(words *v) {
    ints a = INTRINSIC(unpacklo_epi32)((ints)v[0], (ints)v[1]), b = INTRINSIC(unpackhi_epi32)((ints)v[0], (ints)v[1]);
    ints c = INTRINSIC(unpacklo_epi32)((ints)v[2], (ints)v[3]), d = INTRINSIC(unpackhi_epi32)((ints)v[2], (ints)v[3]);
    v[0] = (words)INTRINSIC(unpacklo_epi64)(a, c);
    v[1] = (words)INTRINSIC(unpackhi_epi64)(a, c);
    v[2] = (words)INTRINSIC(unpacklo_epi64)(b, d);
    v[3] = (words)INTRINSIC(unpackhi_epi64)(b, d);
}

/* Each byte of `indices` names one of the 16 in the same 128 bits of `table`, or with bit 7 a zero. */
INLINE words pick_bytes(words table, words indices) {
    return (words)INTRINSIC(shuffle_epi8)((ints)table, (ints)indices);
}
