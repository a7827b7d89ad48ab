/* One thread answers every connection request at once, except those that prove the key: they wait to be accepted. */
#include "base/thread.h"
#include "transport/address.h"
#include "transport/rdma/verbs/link.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

typedef struct {
    struct rdma_cm_id *id;
    hello request;
} applicant;

typedef struct {
    listener base;
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
    int closing_fd;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* for reading `events`, and all below */
    pthread_cond_t has_arrival;
    gate door;
    applicant waiting[MOST_WAITING_CLIENTS]; /* oldest first */
    size_t waiting_count;
    bool is_stopped;
} rdma_listener;

static void reject(const rdma_listener *l, const applicant *a, handshake_step step) {
    verdict reply = gate_reply(&l->door, step, &a->request, 0, 0);
    rdma_reject(a->id, &reply, sizeof reply);
}

static void turn_away(const rdma_listener *l, applicant a, handshake_step step) {
    reject(l, &a, step);
    rdma_destroy_id(a.id);
}

static applicant take_waiting(rdma_listener *l, size_t index) {
    applicant a = l->waiting[index];
    memmove(l->waiting + index, l->waiting + index + 1, (--l->waiting_count - index) * sizeof a);
    return a;
}

static void judge(rdma_listener *l, const cm_event *event) {
    applicant a = {event->id};
    handshake_step step = gate_judge(&l->door, (slice){event->private_data, event->size}, &a.request, clock_now_ns());
    if (l->is_stopped) step = STEP_LEAVING;
    if (step == STEP_ADMITTED && l->waiting_count == MOST_WAITING_CLIENTS) step = STEP_BUSY;
    if (step == STEP_ADMITTED) {
        l->waiting[l->waiting_count++] = a;
        pthread_cond_signal(&l->has_arrival);
    } else {
        turn_away(l, a, step);
    }
}

static void take_event(rdma_listener *l) {
    cm_event event;
    if (!events_next(l->events, &event)) return;
    if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
        judge(l, &event);
    } else if (event.id == l->id && event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
        log_line("the RDMA device was removed: start the daemon again to serve rdma://");
    } else {
        for (size_t i = l->waiting_count; i--;) { /* one that has given up */
            if (l->waiting[i].id == event.id) rdma_destroy_id(take_waiting(l, i).id);
        }
    }
}

static void *keep_door(void *argument) {
    rdma_listener *l = argument;
    struct pollfd fds[] = {{l->closing_fd, POLLIN}, {l->events->fd, POLLIN}};
    for (error ignored; wait_for_fds(fds, COUNT_OF(fds), NO_DEADLINE, &ignored) && !fds[0].revents;) {
        pthread_mutex_lock(&l->lock);
        take_event(l);
        pthread_mutex_unlock(&l->lock);
    }
    return NULL;
}

static bool await_client(listener *base) {
    rdma_listener *l = (rdma_listener *)base;
    pthread_mutex_lock(&l->lock);
    while (!l->waiting_count && !l->is_stopped) pthread_cond_wait(&l->has_arrival, &l->lock);
    bool has_client = l->waiting_count > 0;
    pthread_mutex_unlock(&l->lock);
    return has_client;
}

static channel *admit(const rdma_listener *l, applicant a, error *err) {
    rdma_link *k = link_create(err);
    if (!k) {
        turn_away(l, a, STEP_FAILED);
        return NULL;
    }
    k->id = a.id;
    k->peer_address = a.request.inbox_address;
    k->peer_key = a.request.inbox_key;
    if ((rdma_migrate_id(k->id, k->events) == 0 || error_from_errno(err, "accepting it")) &&
        link_equip(k, l->base.config.message_limit, err)) {
        verdict reply =
            gate_reply(&l->door, STEP_ADMITTED, &a.request, (uintptr_t)k->inbox.memory.data, k->inbox.registered->rkey);
        struct rdma_conn_param terms = link_terms(&reply, sizeof reply);
        if (rdma_accept(k->id, &terms) == 0) return &k->base;
        error_from_errno(err, "accepting it");
    }
    reject(l, &a, STEP_FAILED);
    link_destroy(k);
    return NULL;
}

static channel *accept_client(listener *base, int experts_fd, error *err) {
    (void)experts_fd;
    rdma_listener *l = (rdma_listener *)base;
    error_closed(err);
    pthread_mutex_lock(&l->lock);
    channel *c = l->waiting_count ? admit(l, take_waiting(l, 0), err) : NULL;
    pthread_mutex_unlock(&l->lock);
    return c;
}

static void stop(listener *base) {
    rdma_listener *l = (rdma_listener *)base;
    pthread_mutex_lock(&l->lock);
    l->is_stopped = true;
    while (l->waiting_count) turn_away(l, take_waiting(l, 0), STEP_LEAVING);
    pthread_cond_signal(&l->has_arrival);
    pthread_mutex_unlock(&l->lock);
}

static void close_listener(listener *base) {
    rdma_listener *l = (rdma_listener *)base;
    stop(base);
    if (l->has_thread) {
        eventfd_write(l->closing_fd, 1);
        pthread_join(l->thread, NULL);
    }
    if (l->id) rdma_destroy_id(l->id);
    if (l->events) rdma_destroy_event_channel(l->events);
    if (l->closing_fd >= 0) close(l->closing_fd);
    pthread_cond_destroy(&l->has_arrival);
    pthread_mutex_destroy(&l->lock);
    free(l);
}

/* The first of the name's addresses that an RDMA device has. */
static bool bind_port(rdma_listener *l, const char *address, error *err) {
    struct addrinfo *list = address_resolve(address, true, err);
    if (!list) return false;
    int cause = ENODEV;
    for (const struct addrinfo *at = list; at && cause && cause != EADDRINUSE; at = at->ai_next) {
        cause = rdma_bind_addr(l->id, at->ai_addr) ? errno : 0;
    }
    freeaddrinfo(list);
    if (cause == ENODEV) return error_set(err, "no RDMA device of this machine has that address");
    errno = cause;
    return (!cause && rdma_listen(l->id, MOST_WAITING_CLIENTS) == 0) || error_of_binding(err);
}

static bool start(rdma_listener *l, const char *address, error *err) {
    if ((l->closing_fd = eventfd(0, EFD_CLOEXEC)) < 0) return error_from_errno(err, "creating an eventfd");
    if (!(l->events = events_open(err))) return false;
    if (rdma_create_id(l->events, &l->id, NULL, RDMA_PS_TCP)) return error_of_binding(err);
    if (!bind_port(l, address, err)) return false;
    gate_open(&l->door, &l->base.config, clock_now_ns());
    l->has_thread = thread_start(&l->thread, keep_door, l, err);
    return l->has_thread;
}

static listener *open_listener(const char *address, const listener_config *config, error *err) {
    rdma_listener *l = alloc_zeroed(sizeof *l, err);
    if (!l) return NULL;
    l->base = (listener){&rdma_transport, *config};
    pthread_mutex_init(&l->lock, NULL);
    pthread_cond_init(&l->has_arrival, NULL);
    if (start(l, address, err)) return &l->base;
    close_listener(&l->base);
    return NULL;
}

const transport_kind rdma_transport = {
    .scheme = "rdma://",
    .check = address_check,
    .connect = rdma_open_client,
    .listen = open_listener,
    .wait = await_client,
    .accept = accept_client,
    .stop = stop,
    .close_listener = close_listener,
};
