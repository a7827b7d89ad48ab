/* The daemon's channel to one client. */
#include "transport/tcp/daemon.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

static bool route_frame(channel *base, zmq_msg_t *msg, error *err) {
    tcp_peer *p = (tcp_peer *)base;
    void *router = p->owner->zmq.data;
    zmq_msg_t route;
    zmq_msg_init(&route);
    zmq_msg_copy(&route, &p->route);
    bool ok = !p->has_ended && socket_send(router, &route, ZMQ_SNDMORE) && socket_send(router, msg, 0);
    if (!ok && !p->has_ended && errno == EAGAIN) {
        error_not_reading(err);
    } else if (!ok) {
        error_closed(err);
    }
    zmq_msg_close(&route);
    zmq_msg_close(msg);

    /* A send may have consumed the edge that the router thread waits for on the ROUTER's descriptor. */
    int events = 0;
    if (zmq_getsockopt(router, ZMQ_EVENTS, &events, &(size_t){sizeof events}) || (events & ZMQ_POLLIN)) {
        eventfd_write(p->owner->wake_fd, 1);
    }
    return ok;
}

static bool lock_and_route_frame(channel *base, zmq_msg_t *msg, error *err) {
    pthread_mutex_t *lock = &((tcp_peer *)base)->owner->lock;
    pthread_mutex_lock(lock);
    bool ok = route_frame(base, msg, err);
    pthread_mutex_unlock(lock);
    return ok;
}

static bool peer_send(channel *base, const slice *parts, size_t part_count, error *err) {
    return frames_send_message(base, lock_and_route_frame, parts, part_count, ((tcp_peer *)base)->in.limit, err);
}

static void peer_free(tcp_peer *p) {
    tcp_peer **link = &p->owner->peers;
    while (*link != p) link = &(*link)->next;
    *link = p->next;
    zmq_msg_close(&p->route);
    inbox_close(&p->in);
    pthread_cond_destroy(&p->wakeup);
    free(p);
}

static void mark_ended(tcp_peer *p, const error *why) {
    if (p->has_ended) return;
    error ignored;
    slice reason = why ? slice_of(why->message) : (slice){0};
    if (!p->is_disconnected) frame_send(&p->base, route_frame, FRAME_CLOSE, reason, &ignored);
    if (why) {
        p->why_ended = *why;
    } else {
        error_closed(&p->why_ended);
    }
    p->has_ended = true;
    pthread_cond_signal(&p->wakeup);
}

void peer_end(tcp_peer *p, const error *why) {
    mark_ended(p, why);
    if (!p->is_accepted) peer_free(p);
}

static void peer_close(channel *base) {
    tcp_peer *p = (tcp_peer *)base;
    pthread_mutex_t *lock = &p->owner->lock;
    pthread_mutex_lock(lock);
    p->is_accepted = false;
    peer_end(p, NULL);
    pthread_mutex_unlock(lock);
}

/* A client that died before the router thread read its OPEN leaves no disconnection event. It shows only in a READY
 * that never comes, so that has a deadline too. */
static bool sleep_until_woken(tcp_peer *p, uint64_t deadline_ns, error *err) {
    bool is_in_time = true;
    pthread_mutex_lock(&p->owner->lock);
    while (is_in_time && !p->has_ended && p->in.completed == p->in.taken) {
        uint64_t until_ns = MIN(deadline_ns, p->ready_by_ns);
        struct timespec until = {.tv_sec = (time_t)(until_ns / NS_PER_SECOND),
                                 .tv_nsec = (long)(until_ns % NS_PER_SECOND)};
        is_in_time = clock_now_ns() < until_ns;
        if (is_in_time) pthread_cond_clockwait(&p->wakeup, &p->owner->lock, CLOCK_MONOTONIC, &until);
    }
    pthread_mutex_unlock(&p->owner->lock);
    return is_in_time || error_late(err);
}

static bool peer_receive(channel *base, slice *message, uint64_t deadline_ns, error *err) {
    tcp_peer *p = (tcp_peer *)base;
    for (spinner wait = {0}; !p->is_interrupted;) {
        bool has_ended = p->has_ended; /* read first, so that a last message is not missed */
        if (inbox_take(&p->in, message)) return true;
        if (has_ended) return error_set(err, "%s", p->why_ended.message);
        if (!base->sleeps_at_once && spinner_turn(&wait)) continue;
        if (!sleep_until_woken(p, deadline_ns, err)) return false;
    }
    return error_closed(err);
}

static void peer_interrupt(channel *base) {
    tcp_peer *p = (tcp_peer *)base;
    pthread_mutex_lock(&p->owner->lock);
    p->is_interrupted = true;
    mark_ended(p, NULL);
    pthread_mutex_unlock(&p->owner->lock);
}

static const channel_ops peer_ops = {
    .close = peer_close,
    .send = peer_send,
    .receive = peer_receive,
    .interrupt = peer_interrupt,
};

tcp_peer *peer_create(tcp_listener *l, zmq_msg_t *route, int fd) {
    error ignored;
    tcp_peer *p = alloc_zeroed(sizeof *p, &ignored);
    if (!p) return NULL;
    p->base = (channel){.ops = &peer_ops, .experts_fd = -1};
    p->owner = l;
    p->fd = fd;
    zmq_msg_init(&p->route);
    zmq_msg_copy(&p->route, route);
    pthread_cond_init(&p->wakeup, NULL);
    tcp_peer **end = &l->peers;
    while (*end) end = &(*end)->next;
    *end = p;
    return p;
}

bool peer_welcome(tcp_peer *p, uint64_t message_limit, error *err) {
    p->ready_by_ns = clock_now_ns() + PEER_SILENCE_MS * NS_PER_MS;
    slice body = {(const char *)&message_limit, sizeof message_limit};
    p->is_accepted =
        inbox_open(&p->in, message_limit, err) && frame_send(&p->base, route_frame, FRAME_WELCOME, body, err);
    return p->is_accepted;
}
