/* The thread that reads all that reaches a listener: pieces, hang-ups, and ZeroMQ's questions about keys. */
#include "transport/tcp/daemon.h"

#include <sodium.h>
#include <string.h>
#include <sys/eventfd.h>

enum { PIECES_A_TURN = 64, WATCH_PERIOD_MS = 1000 };

static slice bytes_of(zmq_msg_t *frame) {
    return (slice){zmq_msg_data(frame), zmq_msg_size(frame)};
}

/* CURVE proves only that a client knows the daemon's public key. ZAP (rfc.zeromq.org/spec/27) asks us about its own. */
static void authenticate(tcp_listener *l) {
    enum { REQUEST_ID = 1, CLIENT_KEY = 6, REQUEST_FRAMES };
    zmq_msg_t request[REQUEST_FRAMES];
    for (int i = 0; i < REQUEST_FRAMES; i++) zmq_msg_init(&request[i]);
    int count = 0;
    while (count < REQUEST_FRAMES && frame_receive(l->authenticator, &request[count])) count++;
    if (count) {
        slice key = bytes_of(&request[CLIENT_KEY]);
        bool is_ours = key.size == CURVE_KEY_BYTES && sodium_memcmp(key.data, l->client_key, key.size) == 0;
        slice none = slice_of("");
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
    for (int fd; sockets_next_event(&l->link, &event, &fd);) {
        for (tcp_peer *p = l->peers; p; p = p->next) p->is_disconnected |= p->fd == fd;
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

static void deliver(tcp_peer *p, piece arrived) {
    error why;
    if (!p->is_accepted) {
        peer_end(p, NULL);
    } else if (arrived.kind == PIECE_READY) {
        p->ready_by_ns = NO_DEADLINE;
    } else if (!inbox_add(&p->in, arrived, &why)) {
        peer_end(p, &why);
    } else if (arrived.kind == PIECE_LAST) {
        pthread_cond_signal(&p->has_news);
    }
}

/* False when there was none. What comes from a connection that has no channel is dropped. */
static bool read_piece(tcp_listener *l) {
    zmq_msg_t route, frame;
    zmq_msg_init(&route);
    zmq_msg_init(&frame);
    bool has_piece = frame_receive(l->link.data, &route) && frame_receive(l->link.data, &frame);
    if (has_piece) {
        piece arrived = piece_of(&frame);
        int fd = zmq_msg_get(&frame, ZMQ_SRCFD);
        while (zmq_msg_more(&frame) && frame_receive(l->link.data, &frame)) continue;
        tcp_peer *p = find_peer(l, bytes_of(&route), fd);
        if (p) deliver(p, arrived);
        if (!p && arrived.kind == PIECE_OPEN) greet(l, &route, fd, arrived.body);
    }
    zmq_msg_close(&route);
    zmq_msg_close(&frame);
    return has_piece;
}

/* True once nothing is left, the last pieces of those who hung up included. */
static bool read_pieces(tcp_listener *l, bool has_events) {
    bool is_drained = false;
    for (int i = 0; i < PIECES_A_TURN && !is_drained; i++) {
        pthread_mutex_lock(&l->lock);
        if (has_events && i == 0) note_disconnections(l);
        is_drained = !read_piece(l);
        if (is_drained) end_disconnected(l);
        pthread_mutex_unlock(&l->lock);
    }
    return is_drained;
}

static void watch_hosts(tcp_listener *l) {
    pthread_mutex_lock(&l->lock);
    note_disconnections(l); /* whose descriptors may be another's by now */
    hang_up_on_silent_hosts(l);
    pthread_mutex_unlock(&l->lock);
}

/* The ROUTER is shared, so it is watched through its descriptor, which signals only what is new. */
void *hub_run(void *argument) {
    tcp_listener *l = argument;
    enum { DATA, WAKE, EVENTS, AUTHENTICATOR };
    zmq_pollitem_t items[] = {[DATA] = {NULL, l->data_fd, ZMQ_POLLIN},
                              [WAKE] = {NULL, l->wake_fd, ZMQ_POLLIN},
                              [EVENTS] = {l->link.events, 0, ZMQ_POLLIN},
                              [AUTHENTICATOR] = {l->authenticator, 0, ZMQ_POLLIN}};
    for (uint64_t watch_ns = 0; !l->is_closing;) {
        if (clock_now_ns() >= watch_ns) {
            watch_hosts(l);
            watch_ns = clock_now_ns() + WATCH_PERIOD_MS * NS_PER_MS;
        }
        bool is_drained = read_pieces(l, items[EVENTS].revents);
        zmq_poll(items, COUNT_OF(items), is_drained ? WATCH_PERIOD_MS : 0);
        if (items[WAKE].revents) eventfd_read(l->wake_fd, &(eventfd_t){0});
        if (items[AUTHENTICATOR].revents) authenticate(l);
    }
    return NULL;
}
