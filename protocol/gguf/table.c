/* A table that stays in its file, with a hash of each row as it was loaded. The hashes vouch for what is read, so the
 * file's times do not matter: after a `touch`, or a copy of the same rows over it, the table still serves. */
#include "gguf/internal.h"

#include <stdlib.h>
#include <xxhash.h>

#define SCAN_BYTES (256 * KIB)
#define NO_ROW UINT64_MAX

struct gguf_table {
    const gguf *file;
    const gguf_tensor *tensor;
    uint64_t row_count, row_bytes, scan_rows;
    uint32_t *hashes;
    uint64_t bad_row;            /* the last row that failed, or NO_ROW */
    gguf_file_facts sound_facts; /* of the file when all rows last passed */
};

static uint32_t hash_row(const gguf_table *t, const uint8_t *row) {
    return (uint32_t)XXH3_64bits(row, t->row_bytes);
}

static uint64_t row_offset(const gguf_table *t, uint64_t row) {
    return t->tensor->offset + row * t->row_bytes;
}

uint64_t gguf_table_bytes(const gguf_tensor *tensor) {
    return tensor->shape[1] * sizeof(uint32_t) + SCAN_BYTES;
}

static bool hash_rows(gguf_table *t, progress *bar, error *err) {
    uint8_t *rows = alloc_array(t->scan_rows, t->row_bytes, err);
    bool ok = rows != NULL;
    for (uint64_t first = 0; ok && first < t->row_count; first += t->scan_rows) {
        uint64_t count = MIN(t->scan_rows, t->row_count - first);
        ok = gguf_read(t->file, t->tensor->shard, row_offset(t, first), count * t->row_bytes, rows, err);
        for (uint64_t i = 0; ok && i < count; i++) t->hashes[first + i] = hash_row(t, rows + i * t->row_bytes);
        if (ok) progress_add(bar, count * t->row_bytes);
    }
    free(rows);
    return ok;
}

gguf_table *gguf_table_open(const gguf *g, const gguf_tensor *tensor, progress *bar, error *err) {
    gguf_table *t = alloc_zeroed(sizeof *t, err);
    if (!t) return NULL;
    uint64_t row_bytes = block_format_bytes(tensor->format, tensor->shape[0]);
    *t = (gguf_table){
        .file = g,
        .tensor = tensor,
        .row_count = tensor->shape[1],
        .row_bytes = row_bytes,
        .scan_rows = MAX(SCAN_BYTES / row_bytes, 1),
        .hashes = alloc_array(tensor->shape[1], sizeof *t->hashes, err),
        .bad_row = NO_ROW,
        .sound_facts = gguf_facts_at_opening(g, tensor->shard),
    };
    if (t->hashes && hash_rows(t, bar, err)) return t;
    gguf_table_close(t);
    return NULL;
}

void gguf_table_close(gguf_table *t) {
    if (!t) return;
    free(t->hashes);
    free(t);
}

/* Reads `count` consecutive rows and checks their hashes. After a failed read, a change to the file is the cause that
 * is named, if there was one. */
static bool read_checked(gguf_table *t, uint64_t first, uint64_t count, uint8_t *to, error *err) {
    const shard_file *s = &t->file->shards[t->tensor->shard];
    if (!read_shard(s, row_offset(t, first), count * t->row_bytes, to, err)) {
        t->bad_row = first;
        gguf_check_shard(t->file, t->tensor->shard, &(gguf_file_facts){0}, err);
        return false;
    }
    for (uint64_t i = 0; i < count; i++) {
        if (hash_row(t, to + i * t->row_bytes) == t->hashes[first + i]) continue;
        t->bad_row = first + i;
        return refuse_changed(s, err);
    }
    return true;
}

bool gguf_table_read(gguf_table *t, const uint64_t *rows, uint32_t count, void *to, error *err) {
    for (uint32_t i = 0; i < count; i++) {
        if (!read_checked(t, rows[i], 1, (uint8_t *)to + i * t->row_bytes, err)) return false;
    }
    return true;
}

/* Checks every row. The row that failed last comes first, so that a file which stays wrong costs one read. */
static bool scan(gguf_table *t, error *err) {
    uint8_t *rows = alloc_array(t->scan_rows, t->row_bytes, err);
    bool ok = rows && (t->bad_row == NO_ROW || read_checked(t, t->bad_row, 1, rows, err));
    for (uint64_t first = 0; ok && first < t->row_count; first += t->scan_rows) {
        ok = read_checked(t, first, MIN(t->scan_rows, t->row_count - first), rows, err);
    }
    free(rows);
    return ok;
}

bool gguf_table_check(gguf_table *t, error *err) {
    gguf_file_facts now;
    bool is_unwritten = gguf_check_shard(t->file, t->tensor->shard, &now, &(error){0});
    if (t->bad_row == NO_ROW && (is_unwritten || has_same_times(now, t->sound_facts))) return true;
    if (!scan(t, err)) return false;
    t->bad_row = NO_ROW;
    t->sound_facts = now;
    return true;
}
