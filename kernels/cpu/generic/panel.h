/* A panel is one tile of two vectors of rows, unpacked into bytes and floats. A lane is a row. The formats fill it, and
 * it stays in the L1 cache while the tokens pass by. */
#pragma once

enum { PANEL_VECTORS = 2, PANEL_ROWS = PANEL_VECTORS * VECTOR_LANES };
enum { TILE_STEPS = TILE_ELEMENTS / STEP_ELEMENTS, TILE_UNITS = TILE_ELEMENTS / UNIT_ELEMENTS };
enum { STEP_WORDS = STEP_ELEMENTS / 4, UNIT_WORDS = UNIT_ELEMENTS / 4 };

typedef struct {
    words q[TILE_ELEMENTS / 4];
    floats scales[TILE_UNITS], minimums[TILE_UNITS]; /* one for each group */
} unpacked_tile;

/* Asks for the next panel's rows in the order of memory, a little at every turn of the work, so that memory is never
 * idle. They are too many for the L1 cache. */
typedef struct {
    uintptr_t at, stride; /* a line at most */
} prefetcher;

INLINE void prefetch_next(prefetcher *ahead, size_t count) {
    UNROLLED for (size_t i = 0; i < count; i++, ahead->at += ahead->stride) prefetch_far((const void *)ahead->at);
}

/* One block in each of a vector's rows, and its place in an unpacked_tile. */
typedef struct {
    const uint8_t *block;
    size_t row_bytes;
    words *q;
    floats *scales, *minimums;
    prefetcher ahead;
    size_t step_prefetches;
} unpacking;

/* The block's weights from 32 * index on. */
INLINE void put_32_weights(unpacking *u, size_t index, const words *q) {
    UNROLLED for (size_t k = 0; k < STEP_WORDS; k++) u->q[index * STEP_WORDS + k] = q[k];
    prefetch_next(&u->ahead, u->step_prefetches);
}
