/* O_DIRECT takes only whole pages, and a tensor lies on a 32-byte boundary. So a direct read takes the enclosing pages
 * into a buffer, and is copied from there. */
#include "disk/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { QUEUE_DEPTH = 8 };
#define DIRECT_PIECE_BYTES (DISK_BUFFER_BYTES / DISK_LANES / QUEUE_DEPTH)
#define BUFFERED_PIECE_BYTES (2 * MIB)

typedef struct {
    disk_read rest;
    uint8_t *buffer; /* NULL unless the read is direct */
} piece;

typedef struct {
    struct io_uring ring;
    bool has_ring;
    piece pieces[QUEUE_DEPTH];
    disk_read *next, *end;
    bool has_failed;
    error *failure;
    atomic_ullong arrived_bytes;
} lane_state;

struct disk {
    const gguf *file;
    int fds[MOST_SHARDS]; /* our own, so that their flags are too */
    uint32_t fd_count;
    bool drops_pages;
    region buffers;
    lane_state lanes[DISK_LANES];
};

/* Kernels before 5.6 have a ring, but no plain read on it. */
static int open_ring(lane_state *l) {
    int result = io_uring_queue_init(QUEUE_DEPTH, &l->ring, 0);
    if (result < 0) return -result;
    struct io_uring_probe *probe = io_uring_get_probe_ring(&l->ring);
    l->has_ring = probe && io_uring_opcode_supported(probe, IORING_OP_READ);
    io_uring_free_probe(probe);
    if (!l->has_ring) io_uring_queue_exit(&l->ring);
    return l->has_ring ? 0 : EOPNOTSUPP;
}

static void close_ring(lane_state *l) {
    if (l->has_ring) io_uring_queue_exit(&l->ring);
    l->has_ring = false;
}

static bool open_next_shard(disk *d, bool is_direct, error *err) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", gguf_shard_fd(d->file, d->fd_count));
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return error_from_errno(err, "%s", gguf_shard_path(d->file, d->fd_count));
    d->fds[d->fd_count++] = fd;
    if (!is_direct || fcntl(fd, F_SETFL, O_DIRECT) == 0) return true;
    if (!d->drops_pages) log_line("notice: the file system refuses O_DIRECT, so pages are dropped after each read");
    d->drops_pages = true;
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    return true;
}

disk *disk_open(const gguf *file, bool is_direct, error *err) {
    disk *d = alloc_zeroed(sizeof *d, err);
    if (!d) return NULL;
    d->file = file;
    bool ok = !is_direct || region_map_private(&d->buffers, DISK_BUFFER_BYTES, err);
    while (ok && d->fd_count < gguf_shard_count(file)) ok = open_next_shard(d, is_direct, err);
    if (!ok) {
        disk_close(d);
        return NULL;
    }
    for (int i = 0; is_direct && i < DISK_LANES * QUEUE_DEPTH; i++) {
        d->lanes[i / QUEUE_DEPTH].pieces[i % QUEUE_DEPTH].buffer = d->buffers.data + i * DIRECT_PIECE_BYTES;
    }
    int cause = 0;
    for (int i = 0; !cause && i < DISK_LANES; i++) cause = open_ring(&d->lanes[i]);
    if (cause) log_line("notice: io_uring is not available (%s), so the experts are read with pread", strerror(cause));
    return d;
}

void disk_close(disk *d) {
    if (!d) return;
    for (int i = 0; i < DISK_LANES; i++) close_ring(&d->lanes[i]);
    while (d->fd_count) close(d->fds[--d->fd_count]);
    region_unmap(&d->buffers);
    free(d);
}

static void skip(disk_read *r, uint64_t bytes) {
    *r = (disk_read){r->shard, r->offset + bytes, r->bytes - bytes, r->to + bytes};
}

/* False when there is no more to read. */
static bool refill(lane_state *l, piece *p) {
    if (l->has_failed) return false;
    if (p->rest.bytes) return true;
    while (l->next < l->end && !l->next->bytes) l->next++;
    if (l->next == l->end) return false;
    p->rest = *l->next;
    p->rest.bytes =
        MIN(p->rest.bytes, p->buffer ? DIRECT_PIECE_BYTES - p->rest.offset % PAGE_BYTES : BUFFERED_PIECE_BYTES);
    skip(l->next, p->rest.bytes);
    return true;
}

/* What the kernel is asked for. */
static disk_read span_of(const piece *p) {
    if (!p->buffer) return p->rest;
    uint64_t lead = p->rest.offset % PAGE_BYTES;
    return (disk_read){p->rest.shard, p->rest.offset - lead, ROUND_UP(lead + p->rest.bytes, PAGE_BYTES), p->buffer};
}

/* Takes a byte count or -errno. Any read may be short. */
static void take_result(const disk *d, lane_state *l, piece *p, int64_t result) {
    disk_read span = span_of(p);
    uint64_t lead = p->rest.offset - span.offset;
    if (result > (int64_t)lead) {
        uint64_t bytes = MIN((uint64_t)result - lead, p->rest.bytes);
        if (p->buffer) memcpy(p->rest.to, p->buffer + lead, bytes);
        if (d->drops_pages) posix_fadvise(d->fds[span.shard], (off_t)span.offset, result, POSIX_FADV_DONTNEED);
        skip(&p->rest, bytes);
        l->arrived_bytes += bytes;
    } else if (result != -EINTR && result != -EAGAIN && !l->has_failed) {
        l->has_failed = true;
        error_set(l->failure, "%s: %s", gguf_shard_path(d->file, span.shard),
                  result < 0 ? strerror((int)-result) : "truncated while it was being read");
    }
}

static bool queue_next(const disk *d, lane_state *l, piece *p) {
    if (!refill(l, p)) return false;
    disk_read span = span_of(p);
    struct io_uring_sqe *entry = io_uring_get_sqe(&l->ring);
    io_uring_prep_read(entry, d->fds[span.shard], span.to, (unsigned)span.bytes, span.offset);
    io_uring_sqe_set_data(entry, p);
    return true;
}

static void read_through_ring(const disk *d, lane_state *l) {
    unsigned in_flight = 0;
    for (int i = 0; i < QUEUE_DEPTH; i++) in_flight += queue_next(d, l, &l->pieces[i]);
    while (in_flight) {
        int result = io_uring_submit_and_wait(&l->ring, 1);
        if (result < 0 && result != -EBUSY) take_result(d, l, l->pieces, result);
        if (l->has_failed && in_flight == io_uring_sq_ready(&l->ring)) {
            close_ring(l); /* the kernel took none of these, and must not later */
            return;
        }
        for (struct io_uring_cqe *done; io_uring_peek_cqe(&l->ring, &done) == 0;) {
            piece *p = io_uring_cqe_get_data(done);
            take_result(d, l, p, done->res);
            io_uring_cqe_seen(&l->ring, done);
            in_flight -= !queue_next(d, l, p);
        }
    }
}

static void read_in_turn(const disk *d, lane_state *l) {
    while (refill(l, l->pieces)) {
        disk_read span = span_of(l->pieces);
        ssize_t result = pread(d->fds[span.shard], span.to, span.bytes, (off_t)span.offset);
        take_result(d, l, l->pieces, result < 0 ? -errno : result);
    }
}

uint64_t disk_arrived_bytes(const disk *d) {
    uint64_t bytes = 0;
    for (int i = 0; i < DISK_LANES; i++) bytes += d->lanes[i].arrived_bytes;
    return bytes;
}

bool disk_read_all(disk *d, uint32_t lane, disk_read *reads, size_t count, error *err) {
    lane_state *l = &d->lanes[lane];
    l->next = reads;
    l->end = reads + count;
    l->has_failed = false;
    l->failure = err;
    for (int i = 0; i < QUEUE_DEPTH; i++) l->pieces[i].rest.bytes = 0;
    if (l->has_ring) {
        read_through_ring(d, l);
    } else {
        read_in_turn(d, l);
    }
    return gguf_check_unchanged(d->file, err) && !l->has_failed;
}
