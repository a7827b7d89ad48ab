/* The queues' memfd holds a page with both directions' counters, and then each direction's slots. The peer can write
 * all of it, so a number from there is read once and checked. */
#include "transport/shm/shm.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct {
    _Alignas(64) atomic_ullong sent;
    atomic_ullong sizes[CHANNEL_SLOTS];
    _Alignas(64) atomic_ullong released;
    atomic_uint is_asleep; /* the receiver is, and wants a byte on the socket */
} queue_counters;

typedef struct {
    queue_counters *counters;
    uint8_t *slots;
    uint64_t count; /* of messages sent or received; ours, which the peer cannot write */
} direction;

typedef struct {
    channel base;
    int socket_fd;
    region queues;
    uint64_t slot_bytes;
    direction out, in;
    atomic_bool is_interrupted;
} shm_channel;

uint64_t shm_queues_bytes(uint64_t message_limit) {
    return PAGE_BYTES + ROUND_UP(message_limit, PAGE_BYTES) * 2 * CHANNEL_SLOTS;
}

static void shm_close(channel *base) {
    shm_channel *c = (shm_channel *)base;
    close(c->socket_fd);
    if (base->experts_fd >= 0) close(base->experts_fd);
    region_unmap(&c->queues);
    free(c);
}

static bool shm_send(channel *base, const slice *parts, size_t part_count, error *err) {
    shm_channel *c = (shm_channel *)base;
    queue_counters *q = c->out.counters;
    if (c->out.count - atomic_load(&q->released) >= CHANNEL_SLOTS) return error_not_reading(err);

    uint64_t slot = c->out.count % CHANNEL_SLOTS, size;
    if (!message_measure(parts, part_count, c->slot_bytes, &size, err)) return false;
    message_gather(c->out.slots + slot * c->slot_bytes, parts, part_count);
    atomic_store(&q->sizes[slot], size);
    c->out.count++;
    atomic_store(&q->sent, c->out.count);
    /* A failure here means a full or closed socket: the peer is awake, or the next receive finds it gone. */
    if (atomic_exchange(&q->is_asleep, 0)) send(c->socket_fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    return true;
}

static bool has_message(const shm_channel *c) {
    return atomic_load(&c->in.counters->sent) != c->in.count;
}

static bool sleep_until_woken(shm_channel *c, uint64_t deadline_ns, error *err) {
    atomic_store(&c->in.counters->is_asleep, 1);
    if (has_message(c)) return true;
    if (!wait_readable(c->socket_fd, deadline_ns, err)) return false;
    char wake_bytes[64];
    ssize_t size = recv(c->socket_fd, wake_bytes, sizeof wake_bytes, MSG_DONTWAIT);
    bool is_open = size > 0 || (size < 0 && (errno == EAGAIN || errno == EINTR));
    return is_open || has_message(c) || error_closed(err);
}

static bool shm_receive(channel *base, slice *message, uint64_t deadline_ns, error *err) {
    shm_channel *c = (shm_channel *)base;
    atomic_store(&c->in.counters->released, c->in.count);
    for (spinner wait = {0}; !atomic_load(&c->is_interrupted) && !has_message(c);) {
        if (!base->sleeps_at_once && spinner_turn(&wait)) continue;
        if (!sleep_until_woken(c, deadline_ns, err)) return false;
    }
    if (atomic_load(&c->is_interrupted)) return error_closed(err);

    uint64_t slot = c->in.count % CHANNEL_SLOTS;
    uint64_t size = atomic_load(&c->in.counters->sizes[slot]);
    c->in.count++;
    *message = (slice){(const char *)c->in.slots + slot * c->slot_bytes, size};
    return size <= c->slot_bytes || error_too_long(err, c->slot_bytes);
}

static void shm_interrupt(channel *base) {
    shm_channel *c = (shm_channel *)base;
    atomic_store(&c->is_interrupted, true);
    shutdown(c->socket_fd, SHUT_RDWR);
}

static const channel_ops shm_channel_ops = {
    .close = shm_close,
    .send = shm_send,
    .receive = shm_receive,
    .interrupt = shm_interrupt,
};

channel *shm_channel_create(int socket_fd, region queues, int experts_fd, bool is_daemon, error *err) {
    bool is_whole = queues.bytes >= shm_queues_bytes(1) || error_set(err, "the peer's queues are too small");
    shm_channel *c = is_whole ? alloc_zeroed(sizeof *c, err) : NULL;
    if (!c) {
        close(socket_fd);
        if (experts_fd >= 0) close(experts_fd);
        region_unmap(&queues);
        return NULL;
    }
    c->base = (channel){.ops = &shm_channel_ops, .experts_fd = experts_fd};
    c->socket_fd = socket_fd;
    c->queues = queues;
    c->slot_bytes = (queues.bytes / PAGE_BYTES - 1) / CHANNEL_SLOTS / 2 * PAGE_BYTES;
    queue_counters *counters = (queue_counters *)queues.data;
    direction requests = {.counters = counters, .slots = queues.data + PAGE_BYTES};
    direction replies = {.counters = counters + 1, .slots = requests.slots + CHANNEL_SLOTS * c->slot_bytes};
    c->out = is_daemon ? replies : requests;
    c->in = is_daemon ? requests : replies;
    return &c->base;
}
