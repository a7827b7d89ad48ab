#include "transport/tcp/tcp.h"

#include <errno.h>
#include <netdb.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>

#define EVENTS_ENDPOINT "inproc://events"

enum { UNREAD_PIECES = 64 }; /* at a client; more wait in the daemon's queue */
enum { CURVE_OVERHEAD_BYTES = 64, LAST_WORDS_MS = 200, NEVER_MS = 1000 * 1000 * 1000 };

typedef struct {
    int name, value;
} option;

/* ZeroMQ reconnects in silence, which we put off for good. Turning it off would drop unread messages with the link. */
static const option client_options[] = {
    {ZMQ_LINGER, 0}, {ZMQ_RCVHWM, UNREAD_PIECES}, {ZMQ_RECONNECT_IVL, NEVER_MS}, {ZMQ_HANDSHAKE_IVL, 0}, {0}};

/* The kernel's probes find a host that has gone, and unlike ZeroMQ's heartbeats they spare a suspended client.
 * silence.c does the same while a reply is under way. */
static const option daemon_options[] = {{ZMQ_LINGER, LAST_WORDS_MS},          {ZMQ_ROUTER_MANDATORY, 1},
                                        {ZMQ_HANDSHAKE_IVL, PEER_SILENCE_MS}, {ZMQ_TCP_KEEPALIVE, 1},
                                        {ZMQ_TCP_KEEPALIVE_IDLE, 4},          {ZMQ_TCP_KEEPALIVE_INTVL, 2},
                                        {ZMQ_TCP_KEEPALIVE_CNT, 3},           {0}};

bool error_from_zmq(error *err, const char *doing) {
    int code = errno;
    error_set(err, "%s: %s", doing, zmq_strerror(code));
    return error_add_limits_of(err, code);
}

/* libzmq aborts when it cannot have a descriptor, a thread or memory. Besides its I/O threads it starts one that closes
 * sockets. Each thread takes two descriptors, and the context, each socket and the connection one. */
static bool check_room_for_zmq(int io_thread_count, error *err) {
    enum { OTHER_DESCRIPTORS = 6 };
    uint32_t thread_count = (uint32_t)io_thread_count + 1;
    bool ok = limits_check_descriptors(2 * thread_count + OTHER_DESCRIPTORS, err) &&
              limits_check_threads(thread_count, err) && limits_check_memory(32 * MIB, err);
    return ok || error_prefix(err, "starting ZeroMQ");
}

static bool set_option(void *socket, int name, int value) {
    return zmq_setsockopt(socket, name, &value, sizeof value) == 0;
}

curve_pair curve_pair_for(const shared_key *key, key_purpose purpose) {
    curve_pair pair;
    key_derive(pair.secret, key, purpose);
    crypto_scalarmult_base(pair.public, pair.secret);
    return pair;
}

static bool set_keys(void *socket, bool is_daemon, const shared_key *key) {
    curve_pair daemon = curve_pair_for(key, KEY_FOR_TCP_DAEMON), client = curve_pair_for(key, KEY_FOR_TCP_CLIENT);
    if (is_daemon) {
        return set_option(socket, ZMQ_CURVE_SERVER, 1) &&
               zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, daemon.secret, CURVE_KEY_BYTES) == 0;
    }
    return zmq_setsockopt(socket, ZMQ_CURVE_SERVERKEY, daemon.public, CURVE_KEY_BYTES) == 0 &&
           zmq_setsockopt(socket, ZMQ_CURVE_PUBLICKEY, client.public, CURVE_KEY_BYTES) == 0 &&
           zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, client.secret, CURVE_KEY_BYTES) == 0;
}

/* The daemon has two I/O threads, so that encrypting weights on one connection does not hold up the next. */
bool sockets_open(sockets *s, int type, const shared_key *key, error *err) {
    bool is_daemon = type == ZMQ_ROUTER;
    int io_thread_count = is_daemon ? 2 : 1;
    if (!check_room_for_zmq(io_thread_count, err)) return false;
    int64_t longest_frame = 1 + PIECE_BYTES + CURVE_OVERHEAD_BYTES;
    bool ok = (s->context = zmq_ctx_new()) && zmq_ctx_set(s->context, ZMQ_IO_THREADS, io_thread_count) == 0 &&
              (s->data = zmq_socket(s->context, type)) && (s->events = zmq_socket(s->context, ZMQ_PAIR)) &&
              zmq_setsockopt(s->data, ZMQ_MAXMSGSIZE, &longest_frame, sizeof longest_frame) == 0 &&
              zmq_socket_monitor(s->data, EVENTS_ENDPOINT, ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CONNECT_RETRIED) == 0 &&
              set_option(s->events, ZMQ_RCVHWM, 0) && zmq_connect(s->events, EVENTS_ENDPOINT) == 0 &&
              (!key || set_keys(s->data, is_daemon, key));
    for (const option *o = is_daemon ? daemon_options : client_options; ok && o->name; o++) {
        ok = set_option(s->data, o->name, o->value);
    }
    return ok || error_from_zmq(err, "starting ZeroMQ");
}

void sockets_close(sockets *s) {
    if (s->data) {
        zmq_socket_monitor(s->data, NULL, 0); /* or an I/O thread would wait for ever to report to nobody */
        zmq_close(s->data);
    }
    if (s->events) zmq_close(s->events);
    while (s->context && zmq_ctx_term(s->context) && errno == EINTR) continue;
}

bool sockets_attach(const sockets *s, int (*attach)(void *, const char *), const struct sockaddr *address) {
    bool is_v6 = address->sa_family == AF_INET6;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "", endpoint[sizeof host + sizeof port + 16];
    getnameinfo(address, is_v6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in), host, sizeof host, port,
                sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(endpoint, sizeof endpoint, is_v6 ? "tcp://[%s]:%s" : "tcp://%s:%s", host, port);
    return set_option(s->data, ZMQ_IPV6, is_v6) && attach(s->data, endpoint) == 0;
}

/* A queue's reader reports its progress only at every half of the mark. */
void sockets_fit_queues(const sockets *s, uint64_t message_limit) {
    int mark = (int)(2 * (CHANNEL_SLOTS * DIVIDE_UP(message_limit, PIECE_BYTES) + 2));
    set_option(s->data, ZMQ_SNDHWM, mark);
    set_option(s->data, ZMQ_RCVHWM, mark);
}

/* An event is a frame with its number and a value, and another with the endpoint. */
bool sockets_next_event(const sockets *s, uint16_t *event, int *value) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    bool has_event = frame_receive(s->events, &frame);
    if (has_event) {
        memcpy(event, zmq_msg_data(&frame), sizeof *event);
        memcpy(value, (const char *)zmq_msg_data(&frame) + sizeof *event, sizeof *value);
        frame_receive(s->events, &frame);
    }
    zmq_msg_close(&frame);
    return has_event;
}

bool frame_send(void *socket, zmq_msg_t *frame, int flags) {
    while (zmq_msg_send(frame, socket, flags | ZMQ_DONTWAIT) < 0) {
        if (errno != EINTR) return false;
    }
    return true;
}

bool frame_receive(void *socket, zmq_msg_t *frame) {
    while (zmq_msg_recv(frame, socket, ZMQ_DONTWAIT) < 0) {
        if (errno != EINTR) return false;
    }
    return true;
}

#ifdef __SANITIZE_THREAD__
/* ThreadSanitizer cannot see how a library built without it orders its own threads. */
const char *__tsan_default_suppressions(void) {
    return "called_from_lib:libzmq.so\ncalled_from_lib:libsodium.so\n";
}
#endif
