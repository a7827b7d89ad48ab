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
    channel *accepted = NULL;
    pthread_mutex_lock(&l->lock);
    tcp_peer *p = first_waiting(l);
    if (!p) {
        error_closed(err);
    } else if (check_room_for_client(err) && peer_welcome(p, base->config.message_limit, err)) {
        accepted = &p->base;
    } else {
        peer_end(p, err);
    }
    pthread_mutex_unlock(&l->lock);
    return accepted;
}

static void tcp_stop(listener *base) {
    tcp_listener *l = (tcp_listener *)base;
    pthread_mutex_lock(&l->lock);
    l->is_stopped = true;
    for (tcp_peer *p = first_waiting(l); p; p = first_waiting(l)) peer_end(p, NULL);
    pthread_cond_signal(&l->has_arrival);
    pthread_mutex_unlock(&l->lock);
}

static void tcp_close_listener(listener *base) {
    tcp_listener *l = (tcp_listener *)base;
    tcp_stop(base);
    if (l->has_router_thread) {
        l->is_closing = true;
        eventfd_write(l->wake_fd, 1);
        pthread_join(l->router_thread, NULL);
    }
    if (l->authenticator) zmq_close(l->authenticator);
    sockets_close(&l->zmq);
    if (l->wake_fd >= 0) close(l->wake_fd);
    pthread_cond_destroy(&l->has_arrival);
    pthread_mutex_destroy(&l->lock);
    free(l);
}

static bool is_repeated(const struct addrinfo *list, const struct addrinfo *at) {
    for (const struct addrinfo *earlier = list; earlier != at; earlier = earlier->ai_next) {
        if (earlier->ai_addrlen != at->ai_addrlen) continue;
        if (memcmp(earlier->ai_addr, at->ai_addr, at->ai_addrlen) == 0) return true;
    }
    return false;
}

/* Binds every address of the host. A name may also have addresses that this machine lacks, such as ::1 where IPv6 is
 * off. */
static bool bind_all(tcp_listener *l, const char *address, error *err) {
    struct addrinfo *list = address_resolve(address, true, err);
    if (!list) return false;
    bool has_one = false, ok = true;
    for (const struct addrinfo *at = list; at && ok; at = at->ai_next) {
        if (is_repeated(list, at) || sockets_attach(&l->zmq, zmq_bind, at->ai_addr)) {
            has_one = true;
        } else if (errno != EADDRNOTAVAIL && errno != ENODEV && errno != EAFNOSUPPORT) {
            ok = error_of_binding(err);
        }
    }
    freeaddrinfo(list);
    if (!ok || has_one) return ok;
    errno = EADDRNOTAVAIL;
    return error_of_binding(err);
}

static bool open_authenticator(tcp_listener *l) {
    l->authenticator = zmq_socket(l->zmq.context, ZMQ_REP);
    return l->authenticator && zmq_setsockopt(l->authenticator, ZMQ_LINGER, &(int){0}, sizeof(int)) == 0 &&
           zmq_bind(l->authenticator, "inproc://zeromq.zap.01") == 0;
}

/* The authenticator is opened before the port is bound, since without one ZeroMQ admits any key. */
static bool start_listener(tcp_listener *l, const char *address, const shared_key *key, error *err) {
    l->wake_fd = eventfd(0, EFD_CLOEXEC);
    if (l->wake_fd < 0) return error_from_errno(err, "creating an eventfd");
    if (!sockets_open(&l->zmq, ZMQ_ROUTER, key, err)) return false;
    sockets_fit_queues(&l->zmq, l->base.config.message_limit);
    if (key) memcpy(l->client_key, curve_pair_for(key, KEY_FOR_TCP_CLIENT).public, CURVE_KEY_BYTES);
    if (!open_authenticator(l) || zmq_getsockopt(l->zmq.data, ZMQ_FD, &l->data_fd, &(size_t){sizeof l->data_fd})) {
        return error_from_zmq(err, "starting ZeroMQ");
    }
    if (!bind_all(l, address, err)) return false;
    l->has_router_thread = thread_start(&l->router_thread, router_thread_run, l, err);
    return l->has_router_thread;
}

static listener *tcp_listen(const char *address, const listener_config *config, error *err) {
    tcp_listener *l = alloc_zeroed(sizeof *l, err);
    if (!l) return NULL;
    l->base = (listener){.ops = &tcp_transport, .config = *config};
    pthread_mutex_init(&l->lock, NULL);
    pthread_cond_init(&l->has_arrival, NULL);
    if (start_listener(l, address, config->key, err)) return &l->base;
    tcp_close_listener(&l->base);
    return NULL;
}

const transport_ops tcp_transport = {
    .scheme = "tcp://",
    .check = address_check,
    .connect = tcp_connect,
    .listen = tcp_listen,
    .wait = tcp_wait,
    .accept = tcp_accept,
    .stop = tcp_stop,
    .close_listener = tcp_close_listener,
};
