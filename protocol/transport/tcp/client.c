/* A client's channel is one TCP connection for its whole life, so it never reaches a second daemon. */
#include "transport/tcp/tcp.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

typedef struct {
    channel base;
    sockets zmq;
    zmq_msg_t msg; /* the last frame */
    inbox in;
    int wake_fd;
    bool is_disconnected;
    bool is_in_bulk; /* a long reply is arriving or is likely, so a receive does not spin */
    atomic_bool is_interrupted;
} tcp_client;

static void client_close(channel *base) {
    tcp_client *c = (tcp_client *)base;
    zmq_msg_close(&c->msg);
    sockets_close(&c->zmq);
    inbox_close(&c->in);
    if (c->wake_fd >= 0) close(c->wake_fd);
    free(c);
}

static bool send_frame(channel *base, zmq_msg_t *msg, error *err) {
    if (socket_send(((tcp_client *)base)->zmq.data, msg, 0)) return true;
    zmq_msg_close(msg);
    return error_not_reading(err);
}

static bool client_send(channel *base, const slice *parts, size_t part_count, error *err) {
    return frames_send_message(base, send_frame, parts, part_count, ((tcp_client *)base)->in.limit, err);
}

static void sleep_until_woken(tcp_client *c, int wait_ms) {
    zmq_pollitem_t items[] = {
        {.socket = c->zmq.data, .events = ZMQ_POLLIN},
        {.socket = c->zmq.events, .events = ZMQ_POLLIN},
        {.fd = c->wake_fd, .events = ZMQ_POLLIN},
    };
    zmq_poll(items, COUNT_OF(items), wait_ms);
    uint16_t event;
    int value;
    if (sockets_next_event(&c->zmq, &event, &value)) c->is_disconnected = true;
}

/* Spins for a short reply, but sleeps during a long one, when ZeroMQ's I/O thread needs the core more. */
static bool receive_frame(tcp_client *c, frame *arrived, countdown *left, error *err) {
    for (spinner wait = {0}; !atomic_load(&c->is_interrupted);) {
        if (socket_receive(c->zmq.data, &c->msg)) {
            *arrived = frame_parse(&c->msg);
            if (arrived->type != FRAME_CLOSE) return true;
            if (arrived->body.size) return error_set(err, "%.*s", SLICE_ARGS(arrived->body));
            c->is_disconnected = true;
        }
        if (c->is_disconnected) break;
        int wait_ms = countdown_turn_ms(left);
        if (!wait_ms) return error_late(err);
        if (c->is_in_bulk || !spinner_turn(&wait)) sleep_until_woken(c, wait_ms);
    }
    return error_closed(err);
}

static bool client_receive(channel *base, slice *message, uint64_t deadline_ns, error *err) {
    tcp_client *c = (tcp_client *)base;
    countdown left = countdown_until(deadline_ns);
    while (!inbox_take(&c->in, message)) {
        frame arrived = {0};
        if (!receive_frame(c, &arrived, &left, err) || !inbox_add(&c->in, arrived, err)) return false;
        if (arrived.type == FRAME_MORE) c->is_in_bulk = true;
    }
    c->is_in_bulk = message->size > 4 * (size_t)FRAME_BODY_BYTES;
    return true;
}

static void client_interrupt(channel *base) {
    tcp_client *c = (tcp_client *)base;
    atomic_store(&c->is_interrupted, true);
    eventfd_write(c->wake_fd, 1);
}

static const channel_ops client_ops = {
    .close = client_close,
    .send = client_send,
    .receive = client_receive,
    .interrupt = client_interrupt,
};

static bool exchange_greetings(tcp_client *c, uint64_t deadline_ns, error *err) {
    countdown left = countdown_until(deadline_ns);
    char version = TCP_VERSION;
    if (!frame_send(&c->base, send_frame, FRAME_OPEN, (slice){&version, 1}, err)) return false;

    frame welcome = {0};
    uint64_t limit;
    if (!receive_frame(c, &welcome, &left, err)) return false;
    if (welcome.type != FRAME_WELCOME || welcome.body.size != sizeof limit) {
        return error_set(err, "another program is listening there");
    }
    memcpy(&limit, welcome.body.data, sizeof limit);
    if (!message_check_limit(limit, err) || !inbox_open(&c->in, limit, err)) return false;
    return frame_send(&c->base, send_frame, FRAME_READY, (slice){0}, err);
}

static bool open_sockets(tcp_client *c, const struct sockaddr *daemon, const shared_key *key, error *err) {
    c->wake_fd = eventfd(0, EFD_CLOEXEC);
    if (c->wake_fd < 0) return error_from_errno(err, "connecting");
    if (!sockets_open(&c->zmq, ZMQ_DEALER, key, err)) return false;
    return sockets_attach(&c->zmq, zmq_connect, daemon) || error_from_zmq(err, "connecting");
}

channel *tcp_connect(const char *address, const shared_key *key, uint64_t deadline_ns, bool *is_absent, error *err) {
    struct sockaddr_storage daemon;
    if (!tcp_probe(address, key != NULL, deadline_ns, &daemon, is_absent, err)) return NULL;
    tcp_client *c = alloc_zeroed(sizeof *c, err);
    if (!c) return NULL;
    c->base = (channel){.ops = &client_ops, .experts_fd = -1};
    c->is_in_bulk = true;
    zmq_msg_init(&c->msg);
    if (open_sockets(c, (struct sockaddr *)&daemon, key, err) && exchange_greetings(c, deadline_ns, err)) {
        return &c->base;
    }

    bool was_disconnected = c->is_disconnected;
    bool got_close = frame_parse(&c->msg).type == FRAME_CLOSE;
    client_close(&c->base);
    if (!was_disconnected) return NULL;
    /* A daemon with another key hangs up without a CLOSE, and so does one that dies. Only the first still listens. */
    if (got_close || !key) {
        *is_absent = true;
    } else if (tcp_probe(address, true, deadline_ns, &daemon, is_absent, err)) {
        error_of_keys(err, true, true);
    }
    return NULL;
}
