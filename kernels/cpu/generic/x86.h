/* What both instruction sets' vector.h start from. */
#pragma once

#include "cpu/kernels.h"

#include <immintrin.h>

/* Sanitized and simulated builds need no speed, and would take minutes to compile it. */
#ifdef KERNELS_AS_WRITTEN
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")

INLINE uint16_t load_u16(const uint8_t *at) {
    uint16_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE __m128i load_16_bytes(const void *at) {
    return _mm_loadu_si128((const __m128i *)at);
}

INLINE __m256i load_32_bytes(const void *at) {
    return _mm256_loadu_si256((const __m256i *)at);
}

/* The same pointer, whose origin the compiler no longer knows. It would otherwise keep one for each of a vector's
 * rows, which is more than it has registers for. */
INLINE const uint8_t *opaque(const uint8_t *pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

/* The last three folds of ops/arith.h. */
INLINE float fold_8_lanes(__m256 sums) {
    __m128 four = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

/* The same for eight rows, into a lane each. */
INLINE __m256 fold_8_rows(const __m256 *rows) {
    __m256 fours[4], twos[2];
    UNROLLED for (size_t i = 0; i < 4; i++) {
        fours[i] =
            _mm256_permute2f128_ps(rows[i], rows[i + 4], 0x20) + _mm256_permute2f128_ps(rows[i], rows[i + 4], 0x31);
    }
    UNROLLED for (size_t i = 0; i < 2; i++) {
        __m256 a = fours[2 * i], b = fours[2 * i + 1];
        twos[i] = _mm256_shuffle_ps(a, b, _MM_SHUFFLE(1, 0, 1, 0)) + _mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 2, 3, 2));
    }
    return _mm256_hadd_ps(twos[0], twos[1]);
}
