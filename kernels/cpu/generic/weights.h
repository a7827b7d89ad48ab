/* What is spelt alike in both instruction sets, given the first lines of a vector.h. */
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

/* The vectors that hold the 16 partial sums of a product of floats. */
enum { PARTS = LANES / VECTOR_LANES };

#define EACH_BYTE 0x01010101u

/* How a format's unpacked bytes stand for its weights. The compiler folds these constants away. */
typedef struct {
    int largest; /* of the bytes, which tells AVX2 how many products fit a 16-bit sum */
    int offset;  /* a weight is its byte less this */
    bool has_minimum;
} byte_coding;

/* Signed bytes after `^ SIGNED_FLIP`. */
#define SIGNED_BYTES ((byte_coding){.largest = 255, .offset = SIGNED_FLIP & 128})

INLINE words load_words(const void *at) {
    words v;
    memcpy(&v, at, sizeof v);
    return v;
}

INLINE floats words_to_floats(words v) {
    return INTRINSIC(cvtepi32_ps)((ints)v);
}

INLINE words splat_word(const void *at) {
    int32_t word;
    memcpy(&word, at, sizeof word);
    return (words)INTRINSIC(set1_epi32)(word);
}

/* Within each 128 bits, word j of v[i] becomes word i of v[j]. */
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
