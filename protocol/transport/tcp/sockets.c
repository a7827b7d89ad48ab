#include "transport/tcp/tcp.h"

#include <errno.h>
#include <netdb.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>

#define EVENTS_ENDPOINT "inproc://events"

enum { UNREAD_FRAMES = 64 }; /* at a client; more wait in the daemon's queue */
enum { CURVE_OVERHEAD_BYTES = 64, LINGER_MS = 200, NEVER_MS = 1000 * 1000 * 1000 };

typedef struct {
    int name, value;
} option;

/* ZeroMQ reconnects silently, so the interval is made endless. Turning reconnection off instead would drop unread
 * messages when the connection ends. */
static const option client_options[] = {
    {ZMQ_LINGER, 0}, {ZMQ_RCVHWM, UNREAD_FRAMES}, {ZMQ_RECONNECT_IVL, NEVER_MS}, {ZMQ_HANDSHAKE_IVL, 0}, {0}};

/* TCP's keepalive finds a host that has gone, and unlike ZeroMQ's heartbeats it spares a suspended client. silence.c
 * does the same while a reply is under way. */
static const option daemon_options[] = {{ZMQ_LINGER, LINGER_MS},
                                        {ZMQ_ROUTER_MANDATORY, 1},
                                        {ZMQ_HANDSHAKE_IVL, PEER_SILENCE_MS},
                                        {ZMQ_TCP_KEEPALIVE, 1},
                                        {ZMQ_TCP_KEEPALIVE_IDLE, 4},
                                        {ZMQ_TCP_KEEPALIVE_INTVL, 2},
                                        {ZMQ_TCP_KEEPALIVE_CNT, 3},
                                        {0}};

bool error_from_zmq(error *err, const char *doing) {
    int code = errno;
    error_set(err, "%s: %s", doing, zmq_strerror(code));
    return error_add_limits_of(err, code);
}

/* libzmq aborts when it cannot have a descriptor, a thread or memory. Besides its I/O threads it starts one that closes
 * sockets. Each thread takes two descriptors; the context, each socket and the connection take one each. */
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

static bool create_sockets(sockets *s, int type, int io_thread_count) {
    s->context = zmq_ctx_new();
    if (!s->context || zmq_ctx_set(s->context, ZMQ_IO_THREADS, io_thread_count)) return false;
    s->data = zmq_socket(s->context, type);
    if (!s->data) return false;
    s->events = zmq_socket(s->context, ZMQ_PAIR);
    if (!s->events) return false;
    if (zmq_socket_monitor(s->data, EVENTS_ENDPOINT, ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CONNECT_RETRIED)) return false;
    return set_option(s->events, ZMQ_RCVHWM, 0) && zmq_connect(s->events, EVENTS_ENDPOINT) == 0;
}

static bool configure(void *socket, bool is_daemon, const shared_key *key) {
    int64_t longest_frame = 1 + FRAME_BODY_BYTES + CURVE_OVERHEAD_BYTES;
    if (zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &longest_frame, sizeof longest_frame)) return false;
    if (key && !set_keys(socket, is_daemon, key)) return false;
    for (const option *o = is_daemon ? daemon_options : client_options; o->name; o++) {
        if (!set_option(socket, o->name, o->value)) return false;
    }
    return true;
}

/* The daemon has two I/O threads, so that encrypting weights on one connection does not hold up the next. */
bool sockets_open(sockets *s, int type, const shared_key *key, error *err) {
    bool is_daemon = type == ZMQ_ROUTER;
    int io_thread_count = is_daemon ? 2 : 1;
    if (!check_room_for_zmq(io_thread_count, err)) return false;
    bool ok = create_sockets(s, type, io_thread_count) && configure(s->data, is_daemon, key);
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

/* The mark is doubled, since a ZeroMQ queue's reader reports its progress only at each half of the mark. */
void sockets_fit_queues(const sockets *s, uint64_t message_limit) {
    int mark = (int)(2 * (CHANNEL_SLOTS * DIVIDE_UP(message_limit, FRAME_BODY_BYTES) + 2));
    set_option(s->data, ZMQ_SNDHWM, mark);
    set_option(s->data, ZMQ_RCVHWM, mark);
}

/* An event is a frame with its number and a value, and another with the endpoint. */
bool sockets_next_event(const sockets *s, uint16_t *event, int *value) {
    zmq_msg_t msg;
    zmq_msg_init(&msg);
    bool has_event = socket_receive(s->events, &msg);
    if (has_event) {
        memcpy(event, zmq_msg_data(&msg), sizeof *event);
        memcpy(value, (const char *)zmq_msg_data(&msg) + sizeof *event, sizeof *value);
        socket_receive(s->events, &msg);
    }
    zmq_msg_close(&msg);
    return has_event;
}

bool socket_send(void *socket, zmq_msg_t *msg, int flags) {
    while (zmq_msg_send(msg, socket, flags | ZMQ_DONTWAIT) < 0) {
        if (errno != EINTR) return false;
    }
    return true;
}

bool socket_receive(void *socket, zmq_msg_t *msg) {
    while (zmq_msg_recv(msg, socket, ZMQ_DONTWAIT) < 0) {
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
