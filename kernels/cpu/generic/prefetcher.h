/* Asks for a matrix's later rows a little at every turn of the work, so that memory is never idle. The rows go in
 * stretches: while one is worked on, the next is read as several streams side by side, each about a page long or more.
 * A core gets more from memory that way than from one stream. */
#pragma once

enum { LEAST_STREAM_BYTES = 3072 };

typedef struct {
    uintptr_t at;       /* in the first stream */
    size_t gap, stride; /* from one stream to the next; and from one turn to the next, a line at most */
} prefetcher;

INLINE void prefetch_to(const uint8_t *line, bool is_near) {
    if (is_near) {
        prefetch_line(line);
    } else {
        prefetch_far(line);
    }
}

/* One turn: a line of each stream, into the L1 cache or only as far as the L2. Two streams share an addition. */
INLINE void prefetch_turn(prefetcher *ahead, size_t stream_count, bool is_near) {
    const uint8_t *line = opaque((const uint8_t *)ahead->at);
    for (size_t i = 1; i < stream_count; i += 2) {
        prefetch_to(line, is_near);
        prefetch_to(line + ahead->gap, is_near);
        line = opaque(line + 2 * ahead->gap);
    }
    if (stream_count % 2) prefetch_to(line, is_near);
    ahead->at += ahead->stride;
}

/* The work on some rows at once. */
typedef struct {
    size_t row_bytes;
    size_t row_count; /* a power of two */
    uint32_t stream_count, turn_count;
} stint;

/* For the stint from `first_row` on. The first stretch is asked for at once. Prefetching stops at the matrix's end,
 * since what follows is another thread's, or nobody's. */
static prefetcher plan_prefetches(const matrix *m, size_t first_row, const stint *s) {
    size_t stretch_rows = s->row_count, doublings = 0;
    for (; stretch_rows * s->row_bytes < (size_t)s->stream_count * LEAST_STREAM_BYTES; stretch_rows *= 2) doublings++;
    if (first_row == 0) {
        size_t gap = MIN(stretch_rows, m->rows) * s->row_bytes / s->stream_count;
        prefetcher first = {.at = (uintptr_t)m->data, .gap = gap, .stride = LINE_BYTES};
        for (size_t at = 0; at < gap; at += LINE_BYTES) prefetch_turn(&first, s->stream_count, true);
    }
    size_t rows_done = first_row & (stretch_rows - 1), next_row = first_row - rows_done + stretch_rows;
    if (next_row >= m->rows) return (prefetcher){.at = (uintptr_t)(m->data + first_row * s->row_bytes)};
    uint32_t gap = (uint32_t)(MIN(stretch_rows, m->rows - next_row) * s->row_bytes) / s->stream_count;
    size_t done_bytes = rows_done * gap >> __builtin_ctzll(stretch_rows);
    return (prefetcher){.at = (uintptr_t)(m->data + next_row * s->row_bytes + done_bytes),
                        .gap = gap,
                        .stride = DIVIDE_UP(gap >> doublings, s->turn_count)};
}
