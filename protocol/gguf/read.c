/* Tensors are read and never mapped: a mapping would silently show the new bytes of an overwritten file, and raise
 * SIGBUS if the file shrank. */
#include "gguf/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BOUNCE_BYTES MIB
#define LARGEST_FOLIO_BYTES (2 * MIB)

bool gguf_use_direct_io(const gguf *g, error *err) {
    for (uint32_t shard = 0; !gguf_is_remote(g) && shard < gguf_shard_count(g); shard++) {
        if (fcntl(gguf_shard_fd(g, shard), F_SETFL, O_DIRECT)) {
            return error_from_errno(err, "%s: its file system refuses direct I/O (-dio)", gguf_shard_path(g, shard));
        }
    }
    return true;
}

/* One pread. `bounce` is NULL, or for direct I/O, which takes only whole pages, an aligned buffer to read through. */
static ssize_t read_some(int fd, uint64_t offset, uint64_t bytes, uint8_t *to, uint8_t *bounce) {
    if (!bounce) return pread(fd, to, bytes, (off_t)offset);
    uint64_t lead = offset % PAGE_BYTES;
    ssize_t result = pread(fd, bounce, MIN(ROUND_UP(lead + bytes, PAGE_BYTES), BOUNCE_BYTES), (off_t)(offset - lead));
    if (result < 0) return result;
    bytes = MIN(bytes, (uint64_t)result - MIN(lead, (uint64_t)result));
    memcpy(to, bounce + lead, bytes);
    return (ssize_t)bytes;
}

/* Asks by tensor and not by file offset, since the source may restart with the same model split into other shards. */
static bool read_remote(const gguf *g, uint32_t shard, uint64_t offset, uint64_t bytes, void *to, error *err) {
    for (uint32_t i = 0; i < g->tensor_count; i++) {
        const gguf_tensor *t = &g->tensors[i];
        bool is_inside = offset >= t->offset && bytes <= t->bytes && offset - t->offset <= t->bytes - bytes;
        if (t->shard != shard || !is_inside) continue;
        return g->source->read_tensor(g->source, i, offset - t->offset, bytes, to, err);
    }
    return error_set(err, "%s: a read lies outside every tensor", gguf_shard_path(g, shard));
}

bool read_shard(const shard_file *s, uint64_t offset, uint64_t bytes, void *to, error *err) {
    uint8_t *bounce = NULL;
    if (fcntl(s->fd, F_GETFL) & O_DIRECT) {
        bounce = aligned_alloc(PAGE_BYTES, MIN(ROUND_UP(bytes, PAGE_BYTES) + PAGE_BYTES, BOUNCE_BYTES));
        if (!bounce) return error_of_memory(err);
    }
    bool ok = true;
    for (uint64_t done = 0; ok && done < bytes;) {
        ssize_t result = read_some(s->fd, offset + done, bytes - done, (uint8_t *)to + done, bounce);
        if (result > 0) {
            done += (uint64_t)result;
        } else if (result == 0) {
            ok = error_set(err, "%s: truncated while it was being read", s->path);
        } else if (errno != EINTR) {
            ok = error_from_errno(err, "%s", s->path);
        }
    }
    free(bounce);
    return ok;
}

/* Checks after a read that the file has not changed. A change is also the likeliest cause of a failed read, so its
 * message replaces the read's. */
static bool finish_reading(const gguf *g, uint32_t shard, bool was_read, error *err) {
    return gguf_check_shard(g, shard, &(gguf_file_facts){0}, err) && was_read;
}

bool gguf_read(const gguf *g, uint32_t shard, uint64_t offset, uint64_t bytes, void *to, error *err) {
    if (gguf_is_remote(g)) return read_remote(g, shard, offset, bytes, to, err);
    return finish_reading(g, shard, read_shard(&g->shards[shard], offset, bytes, to, err), err);
}

bool gguf_read_rows(const gguf *g, const gguf_tensor *t, const uint64_t *rows, uint32_t count, void *to, error *err) {
    uint64_t row_bytes = block_format_bytes(t->format, t->shape[0]);
    if (g->source) return g->source->read_rows(g->source, (uint32_t)(t - g->tensors), rows, count, row_bytes, to, err);
    bool ok = true;
    for (uint32_t i = 0; ok && i < count; i++) {
        uint8_t *row = (uint8_t *)to + i * row_bytes;
        ok = read_shard(&g->shards[t->shard], t->offset + rows[i] * row_bytes, row_bytes, row, err);
    }
    return finish_reading(g, t->shard, ok, err);
}

void gguf_expect_rows(const gguf *g, const gguf_tensor *t, const uint64_t *rows, uint32_t count) {
    int fd = gguf_shard_fd(g, t->shard);
    if (gguf_is_remote(g) || (fcntl(fd, F_GETFL) & O_DIRECT)) return;
    uint64_t row_bytes = block_format_bytes(t->format, t->shape[0]);
    for (uint32_t i = 0; i < count; i++) {
        posix_fadvise(fd, (off_t)(t->offset + rows[i] * row_bytes), (off_t)row_bytes, POSIX_FADV_WILLNEED);
    }
}

/* The kernel drops only folios that lie wholly in the range. */
void gguf_drop_cached(const gguf *g, const gguf_tensor *t) {
    uint64_t from = t->offset - t->offset % LARGEST_FOLIO_BYTES;
    uint64_t bytes = ROUND_UP(t->offset + t->bytes, LARGEST_FOLIO_BYTES) - from;
    posix_fadvise(gguf_shard_fd(g, t->shard), (off_t)from, (off_t)bytes, POSIX_FADV_DONTNEED);
}
