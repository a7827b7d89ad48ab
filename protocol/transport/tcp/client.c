/* A client's channel is one TCP connection for its whole life, so it never reaches a second daemon. */
#include "transport/tcp/tcp.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

typedef struct {
    channel base;
    sockets link;
    zmq_msg_t frame; /* the last piece */
    inbox in;
    int wake_fd;
    bool is_disconnected, is_in_bulk;
    atomic_bool is_interrupted;
} tcp_client;

static void client_close(channel *base) {
    tcp_client *c = (tcp_client *)base;
    zmq_msg_close(&c->frame);
    sockets_close(&c->link);
    inbox_close(&c->in);
    if (c->wake_fd >= 0) close(c->wake_fd);
    free(c);
}

static bool send_frame(channel *base, zmq_msg_t *frame, error *err) {
    if (frame_send(((tcp_client *)base)->link.data, frame, 0)) return true;
    zmq_msg_close(frame);
    return error_not_reading(err);
}

static bool client_send(channel *base, const slice *parts, size_t part_count, error *err) {
    return pieces_send(base, send_frame, parts, part_count, ((tcp_client *)base)->in.limit, err);
}

static void sleep_until_news(tcp_client *c, int wait_ms) {
    zmq_pollitem_t items[] = {
        {c->link.data, 0, ZMQ_POLLIN}, {c->link.events, 0, ZMQ_POLLIN}, {NULL, c->wake_fd, ZMQ_POLLIN}};
    zmq_poll(items, COUNT_OF(items), wait_ms);
    uint16_t event;
    int value;
    c->is_disconnected |= sockets_next_event(&c->link, &event, &value);
}

/* Spins for a short reply. For a long one the I/O thread needs the core more. */
static bool receive_piece(tcp_client *c, piece *p, countdown *left, error *err) {
    for (spinner wait = {0}; !atomic_load(&c->is_interrupted);) {
        if (frame_receive(c->link.data, &c->frame)) {
            *p = piece_of(&c->frame);
            if (p->kind != PIECE_CLOSE) return true;
            if (p->body.size) return error_set(err, "%.*s", SLICE_ARGS(p->body));
            c->is_disconnected = true;
        }
        if (c->is_disconnected) break;
        int wait_ms = countdown_turn_ms(left);
        if (!wait_ms) return error_late(err);
        if (c->is_in_bulk || !spinner_turn(&wait)) sleep_until_news(c, wait_ms);
    }
    return error_closed(err);
}

static bool client_receive(channel *base, slice *message, uint64_t deadline_ns, error *err) {
    tcp_client *c = (tcp_client *)base;
    countdown left = countdown_until(deadline_ns);
    while (!inbox_take(&c->in, message)) {
        piece p = {0};
        if (!receive_piece(c, &p, &left, err) || !inbox_add(&c->in, p, err)) return false;
        c->is_in_bulk |= p.kind == PIECE_MORE;
    }
    c->is_in_bulk = message->size > 4 * (size_t)PIECE_BYTES;
    return true;
}

static void client_interrupt(channel *base) {
    tcp_client *c = (tcp_client *)base;
    atomic_store(&c->is_interrupted, true);
    eventfd_write(c->wake_fd, 1);
}

static const channel_kind client_kind = {client_close, client_send, client_receive, client_interrupt};

static bool open_session(tcp_client *c, uint64_t deadline_ns, error *err) {
    piece p = {0};
    uint64_t limit;
    countdown left = countdown_until(deadline_ns);
    if (!piece_send(&c->base, send_frame, PIECE_OPEN, (slice){&(char){TCP_VERSION}, 1}, err) ||
        !receive_piece(c, &p, &left, err)) {
        return false;
    }
    if (p.kind != PIECE_WELCOME || p.body.size != sizeof limit) {
        return error_set(err, "another program is listening there");
    }
    memcpy(&limit, p.body.data, sizeof limit);
    if (!message_check_limit(limit, err)) return false;
    return inbox_open(&c->in, limit, err) && piece_send(&c->base, send_frame, PIECE_READY, (slice){0}, err);
}

channel *tcp_connect(const char *address, const shared_key *key, uint64_t deadline_ns, bool *is_absent, error *err) {
    struct sockaddr_storage daemon;
    tcp_client *c = tcp_probe(address, key, deadline_ns, &daemon, is_absent, err) ? alloc_zeroed(sizeof *c, err) : NULL;
    if (!c) return NULL;
    c->base = (channel){&client_kind, -1};
    c->is_in_bulk = true;
    zmq_msg_init(&c->frame);
    if (((c->wake_fd = eventfd(0, EFD_CLOEXEC)) >= 0 || error_from_errno(err, "connecting")) &&
        sockets_open(&c->link, ZMQ_DEALER, key, err) &&
        (sockets_attach(&c->link, zmq_connect, (struct sockaddr *)&daemon) || error_from_zmq(err, "connecting")) &&
        open_session(c, deadline_ns, err)) {
        return &c->base;
    }
    /* A daemon that cannot decrypt our hello hangs up without a word. So does one that dies, but it then stays away. */
    bool was_told = piece_of(&c->frame).kind == PIECE_CLOSE, is_cut = c->is_disconnected;
    client_close(&c->base);
    if (!is_cut) return NULL;
    if (was_told || !key) {
        *is_absent = true;
    } else if (tcp_probe(address, true, deadline_ns, &daemon, is_absent, err)) {
        error_of_keys(err, true, true);
    }
    return NULL;
}
