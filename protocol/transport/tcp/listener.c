#include "base/thread.h"
#include "transport/address.h"
#include "transport/tcp/daemon.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

static tcp_peer *first_waiting(const tcp_listener *l) {
    tcp_peer *p = l->peers;
    while (p && p->is_accepted) p = p->next;
    return p;
}

static bool tcp_wait(listener *base) {
    tcp_listener *l = (tcp_listener *)base;
    pthread_mutex_lock(&l->lock);
    while (!l->is_stopped && !first_waiting(l)) pthread_cond_wait(&l->has_arrival, &l->lock);
    bool is_open = !l->is_stopped;
    pthread_mutex_unlock(&l->lock);
    return is_open;
}

static channel *tcp_accept(listener *base, int experts_fd, error *err) {
    (void)experts_fd;
    tcp_listener *l = (tcp_listener *)base;
    pthread_mutex_lock(&l->lock);
    tcp_peer *p = first_waiting(l);
    bool ok = p ? check_room_for_client(err) && peer_welcome(p, base->config.message_limit, err) : error_closed(err);
    if (p && !ok) peer_end(p, err);
    pthread_mutex_unlock(&l->lock);
    return ok ? (channel *)p : NULL;
}

static void tcp_stop(listener *base) {
    tcp_listener *l = (tcp_listener *)base;
    pthread_mutex_lock(&l->lock);
    l->is_stopped = true;
    for (tcp_peer *p; (p = first_waiting(l));) peer_end(p, NULL);
    pthread_cond_signal(&l->has_arrival);
    pthread_mutex_unlock(&l->lock);
}

static void tcp_close_listener(listener *base) {
    tcp_listener *l = (tcp_listener *)base;
    tcp_stop(base);
    if (l->has_hub) {
        l->is_closing = true;
        eventfd_write(l->wake_fd, 1);
        pthread_join(l->hub, NULL);
    }
    if (l->authenticator) zmq_close(l->authenticator);
    sockets_close(&l->link);
    if (l->wake_fd >= 0) close(l->wake_fd);
    pthread_cond_destroy(&l->has_arrival);
    pthread_mutex_destroy(&l->lock);
    free(l);
}

/* A name may also have addresses that this machine lacks, such as ::1 where IPv6 is off. */
static bool bind_all(tcp_listener *l, const char *address, error *err) {
    struct addrinfo *list = address_resolve(address, true, err);
    if (!list) return false;
    bool has_one = false, ok = true;
    for (const struct addrinfo *at = list; at && ok; at = at->ai_next) {
        bool is_repeated = false;
        for (const struct addrinfo *earlier = list; earlier != at; earlier = earlier->ai_next) {
            is_repeated |=
                earlier->ai_addrlen == at->ai_addrlen && !memcmp(earlier->ai_addr, at->ai_addr, at->ai_addrlen);
        }
        if (is_repeated || sockets_attach(&l->link, zmq_bind, at->ai_addr)) {
            has_one = true;
        } else if (errno != EADDRNOTAVAIL && errno != ENODEV && errno != EAFNOSUPPORT) {
            ok = error_of_binding(err);
        }
    }
    freeaddrinfo(list);
    errno = EADDRNOTAVAIL;
    return ok && (has_one || error_of_binding(err));
}

/* The authenticator comes before the port: without one ZeroMQ admits any key. */
static bool start_listener(tcp_listener *l, const char *address, const shared_key *key, error *err) {
    if ((l->wake_fd = eventfd(0, EFD_CLOEXEC)) < 0) return error_from_errno(err, "creating an eventfd");
    if (!sockets_open(&l->link, ZMQ_ROUTER, key, err)) return false;
    sockets_fit_queues(&l->link, l->base.config.message_limit);
    if (key) memcpy(l->client_key, curve_pair_for(key, KEY_FOR_TCP_CLIENT).public, CURVE_KEY_BYTES);
    if (!(l->authenticator = zmq_socket(l->link.context, ZMQ_REP)) ||
        zmq_setsockopt(l->authenticator, ZMQ_LINGER, &(int){0}, sizeof(int)) ||
        zmq_bind(l->authenticator, "inproc://zeromq.zap.01") ||
        zmq_getsockopt(l->link.data, ZMQ_FD, &l->data_fd, &(size_t){sizeof l->data_fd})) {
        return error_from_zmq(err, "starting ZeroMQ");
    }
    if (!bind_all(l, address, err)) return false;
    l->has_hub = thread_start(&l->hub, hub_run, l, err);
    return l->has_hub;
}

static listener *tcp_listen(const char *address, const listener_config *config, error *err) {
    tcp_listener *l = alloc_zeroed(sizeof *l, err);
    if (!l) return NULL;
    l->base = (listener){&tcp_transport, *config};
    pthread_mutex_init(&l->lock, NULL);
    pthread_cond_init(&l->has_arrival, NULL);
    if (start_listener(l, address, config->key, err)) return &l->base;
    tcp_close_listener(&l->base);
    return NULL;
}

const transport_kind tcp_transport = {
    .scheme = "tcp://",
    .check = address_check,
    .connect = tcp_connect,
    .listen = tcp_listen,
    .wait = tcp_wait,
    .accept = tcp_accept,
    .stop = tcp_stop,
    .close_listener = tcp_close_listener,
};
