/* The thread that reads all that reaches a listener: frames, disconnections, and ZeroMQ's questions about keys. */
#include "transport/tcp/daemon.h"

#include <sodium.h>
#include <string.h>
#include <sys/eventfd.h>

enum { FRAMES_A_TURN = 64, WATCH_PERIOD_MS = 1000 };

static slice bytes_of(zmq_msg_t *msg) {
    return (slice){zmq_msg_data(msg), zmq_msg_size(msg)};
}

/* CURVE proves only that a client knows the daemon's public key. Through ZAP (rfc.zeromq.org/spec/27) ZeroMQ asks us
 * whether to admit the client's public key. */
static void authenticate(tcp_listener *l) {
    enum { REQUEST_ID = 1, CLIENT_KEY = 6, REQUEST_FRAMES };
    zmq_msg_t request[REQUEST_FRAMES];
    for (int i = 0; i < REQUEST_FRAMES; i++) zmq_msg_init(&request[i]);
    int count = 0;
    while (count < REQUEST_FRAMES && socket_receive(l->authenticator, &request[count])) count++;
    if (count) {
        slice key = bytes_of(&request[CLIENT_KEY]);
        bool is_ours = key.size == CURVE_KEY_BYTES && sodium_memcmp(key.data, l->client_key, key.size) == 0;
        slice none = slice_of("");
        /* Version, request id, status code, status text, user id, metadata. */
        slice reply[] = {
            slice_of("1.0"), bytes_of(&request[REQUEST_ID]), slice_of(is_ours ? "200" : "400"), none, none, none};
        for (size_t i = 0; i < COUNT_OF(reply); i++) {
            zmq_send(l->authenticator, reply[i].data, reply[i].size, i + 1 < COUNT_OF(reply) ? ZMQ_SNDMORE : 0);
        }
    }
    for (int i = 0; i < REQUEST_FRAMES; i++) zmq_msg_close(&request[i]);
}

static void note_disconnections(tcp_listener *l) {
    uint16_t event;
    int fd;
    while (sockets_next_event(&l->zmq, &event, &fd)) {
        for (tcp_peer *p = l->peers; p; p = p->next) {
            if (p->fd == fd) p->is_disconnected = true;
        }
    }
}

static void end_disconnected(tcp_listener *l) {
    for (tcp_peer *p = l->peers, *next; p; p = next) {
        next = p->next;
        if (p->is_disconnected) peer_end(p, NULL);
    }
}

static tcp_peer *find_peer(tcp_listener *l, slice route, int fd) {
    for (tcp_peer *p = l->peers; p; p = p->next) {
        slice theirs = bytes_of(&p->route);
        if (p->fd != fd || p->has_ended || theirs.size != route.size) continue;
        if (memcmp(theirs.data, route.data, route.size) == 0) return p;
    }
    return NULL;
}

/* For an OPEN: the client waits to be accepted, or is refused at once. */
static void greet(tcp_listener *l, zmq_msg_t *route, int fd, slice body) {
    note_disconnections(l); /* of an earlier connection that had this descriptor */
    int waiting_count = 0;
    for (const tcp_peer *p = l->peers; p; p = p->next) waiting_count += !p->is_accepted;
    tcp_peer *p = peer_create(l, route, fd);
    if (!p) return;

    error why;
    uint8_t version = body.size ? (uint8_t)body.data[0] : 0;
    if (version != TCP_VERSION) {
        error_set(&why, "the daemon speaks tcp version %d, and the client version %u", TCP_VERSION, version);
        peer_end(p, &why);
    } else if (waiting_count >= MOST_WAITING_CLIENTS) {
        error_set(&why, "%d clients are waiting already", MOST_WAITING_CLIENTS);
        peer_end(p, &why);
    } else if (l->is_stopped) {
        peer_end(p, NULL);
    } else {
        pthread_cond_signal(&l->has_arrival);
    }
}

static void deliver(tcp_peer *p, frame arrived) {
    error why;
    if (!p->is_accepted) {
        peer_end(p, NULL);
    } else if (arrived.type == FRAME_READY) {
        p->ready_by_ns = NO_DEADLINE;
    } else if (!inbox_add(&p->in, arrived, &why)) {
        peer_end(p, &why);
    } else if (arrived.type == FRAME_LAST) {
        pthread_cond_signal(&p->wakeup);
    }
}

/* False when no frame was waiting. A frame from a connection that has no peer is dropped, unless it is an OPEN. */
static bool read_frame(tcp_listener *l) {
    zmq_msg_t route, msg;
    zmq_msg_init(&route);
    zmq_msg_init(&msg);
    bool has_frame = socket_receive(l->zmq.data, &route) && socket_receive(l->zmq.data, &msg);
    if (has_frame) {
        frame arrived = frame_parse(&msg);
        int fd = zmq_msg_get(&msg, ZMQ_SRCFD);
        while (zmq_msg_more(&msg) && socket_receive(l->zmq.data, &msg)) continue;
        tcp_peer *p = find_peer(l, bytes_of(&route), fd);
        if (p) {
            deliver(p, arrived);
        } else if (arrived.type == FRAME_OPEN) {
            greet(l, &route, fd, arrived.body);
        }
    }
    zmq_msg_close(&route);
    zmq_msg_close(&msg);
    return has_frame;
}

/* True once the ROUTER is drained. Only then are disconnected peers ended, so that their last frames are not lost. */
static bool read_frames(tcp_listener *l, bool has_events) {
    bool is_drained = false;
    for (int i = 0; i < FRAMES_A_TURN && !is_drained; i++) {
        pthread_mutex_lock(&l->lock);
        if (has_events && i == 0) note_disconnections(l);
        is_drained = !read_frame(l);
        if (is_drained) end_disconnected(l);
        pthread_mutex_unlock(&l->lock);
    }
    return is_drained;
}

static void watch_hosts(tcp_listener *l) {
    pthread_mutex_lock(&l->lock);
    note_disconnections(l); /* or a reused descriptor could be shut down for the wrong peer */
    hang_up_on_silent_hosts(l);
    pthread_mutex_unlock(&l->lock);
}

/* Other threads send on the ROUTER, so this one polls only its descriptor, which is edge-triggered. */
void *router_thread_run(void *argument) {
    tcp_listener *l = argument;
    enum { DATA, WAKE, EVENTS, AUTHENTICATOR };
    zmq_pollitem_t items[] = {
        [DATA] = {.fd = l->data_fd, .events = ZMQ_POLLIN},
        [WAKE] = {.fd = l->wake_fd, .events = ZMQ_POLLIN},
        [EVENTS] = {.socket = l->zmq.events, .events = ZMQ_POLLIN},
        [AUTHENTICATOR] = {.socket = l->authenticator, .events = ZMQ_POLLIN},
    };
    uint64_t watch_ns = 0;
    while (!l->is_closing) {
        if (clock_now_ns() >= watch_ns) {
            watch_hosts(l);
            watch_ns = clock_now_ns() + WATCH_PERIOD_MS * NS_PER_MS;
        }
        bool is_drained = read_frames(l, items[EVENTS].revents);
        zmq_poll(items, COUNT_OF(items), is_drained ? WATCH_PERIOD_MS : 0);
        if (items[WAKE].revents) eventfd_read(l->wake_fd, &(eventfd_t){0});
        if (items[AUTHENTICATOR].revents) authenticate(l);
    }
    return NULL;
}
