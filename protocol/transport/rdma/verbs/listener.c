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
    handshake_request request;
} waiting_client;

typedef struct {
    listener base;
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
    int closing_fd;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* for reading `events`, and all below */
    pthread_cond_t has_arrival;
    handshake_server handshake;
    waiting_client waiting[MOST_WAITING_CLIENTS]; /* oldest first */
    size_t waiting_count;
    bool is_stopped;
} rdma_listener;

static void reject(const rdma_listener *l, const waiting_client *client, handshake_code code) {
    handshake_reply reply = handshake_make_reply(&l->handshake, code, &client->request, 0, 0);
    rdma_reject(client->id, &reply, sizeof reply);
}

static void turn_away(const rdma_listener *l, waiting_client client, handshake_code code) {
    reject(l, &client, code);
    rdma_destroy_id(client.id);
}

static waiting_client take_waiting(rdma_listener *l, size_t index) {
    waiting_client client = l->waiting[index];
    l->waiting_count--;
    memmove(l->waiting + index, l->waiting + index + 1, (l->waiting_count - index) * sizeof client);
    return client;
}

static void judge(rdma_listener *l, const cm_event *event) {
    waiting_client client = {.id = event->id};
    handshake_code code =
        handshake_judge(&l->handshake, (slice){event->private_data, event->size}, &client.request, clock_now_ns());
    if (l->is_stopped) code = HANDSHAKE_LEAVING;
    if (code == HANDSHAKE_ADMITTED && l->waiting_count == MOST_WAITING_CLIENTS) code = HANDSHAKE_BUSY;
    if (code == HANDSHAKE_ADMITTED) {
        l->waiting[l->waiting_count++] = client;
        pthread_cond_signal(&l->has_arrival);
    } else {
        turn_away(l, client, code);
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
        for (size_t i = l->waiting_count; i--;) { /* a waiting client has given up */
            if (l->waiting[i].id == event.id) rdma_destroy_id(take_waiting(l, i).id);
        }
    }
}

static void *answer_requests(void *argument) {
    rdma_listener *l = argument;
    struct pollfd fds[] = {{.fd = l->closing_fd, .events = POLLIN}, {.fd = l->events->fd, .events = POLLIN}};
    error ignored;
    while (wait_for_fds(fds, COUNT_OF(fds), NO_DEADLINE, &ignored) && !fds[0].revents) {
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

static bool accept_link(const rdma_listener *l, rdma_link *link, const handshake_request *request, error *err) {
    if (rdma_migrate_id(link->id, link->events)) return error_from_errno(err, "accepting it");
    if (!link_create_queues(link, l->base.config.message_limit, err)) return false;
    handshake_reply reply = handshake_make_reply(&l->handshake, HANDSHAKE_ADMITTED, request,
                                                 (uintptr_t)link->inbox.memory.data, link->inbox.mr->rkey);
    struct rdma_conn_param params = link_connection_params(&reply, sizeof reply);
    return rdma_accept(link->id, &params) == 0 || error_from_errno(err, "accepting it");
}

static channel *admit(const rdma_listener *l, waiting_client client, error *err) {
    rdma_link *link = link_create(err);
    if (!link) {
        turn_away(l, client, HANDSHAKE_FAILED);
        return NULL;
    }
    link->id = client.id;
    link->peer_address = client.request.inbox_address;
    link->peer_key = client.request.inbox_key;
    if (accept_link(l, link, &client.request, err)) return &link->base;
    reject(l, &client, HANDSHAKE_FAILED);
    link_destroy(link);
    return NULL;
}

static channel *accept_client(listener *base, int experts_fd, error *err) {
    (void)experts_fd;
    rdma_listener *l = (rdma_listener *)base;
    error_closed(err); /* for a client that has given up since listener_wait */
    pthread_mutex_lock(&l->lock);
    channel *c = l->waiting_count ? admit(l, take_waiting(l, 0), err) : NULL;
    pthread_mutex_unlock(&l->lock);
    return c;
}

static void stop(listener *base) {
    rdma_listener *l = (rdma_listener *)base;
    pthread_mutex_lock(&l->lock);
    l->is_stopped = true;
    while (l->waiting_count) turn_away(l, take_waiting(l, 0), HANDSHAKE_LEAVING);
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

/* Binds the first of the host's addresses that an RDMA device has. */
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
    l->closing_fd = eventfd(0, EFD_CLOEXEC);
    if (l->closing_fd < 0) return error_from_errno(err, "creating an eventfd");
    l->events = events_open(err);
    if (!l->events) return false;
    if (rdma_create_id(l->events, &l->id, NULL, RDMA_PS_TCP)) return error_of_binding(err);
    if (!bind_port(l, address, err)) return false;
    handshake_server_init(&l->handshake, &l->base.config, clock_now_ns());
    l->has_thread = thread_start(&l->thread, answer_requests, l, err);
    return l->has_thread;
}

static listener *open_listener(const char *address, const listener_config *config, error *err) {
    rdma_listener *l = alloc_zeroed(sizeof *l, err);
    if (!l) return NULL;
    l->base = (listener){.ops = &rdma_transport, .config = *config};
    pthread_mutex_init(&l->lock, NULL);
    pthread_cond_init(&l->has_arrival, NULL);
    if (start(l, address, err)) return &l->base;
    close_listener(&l->base);
    return NULL;
}

const transport_ops rdma_transport = {
    .scheme = "rdma://",
    .check = address_check,
    .connect = rdma_open_client,
    .listen = open_listener,
    .wait = await_client,
    .accept = accept_client,
    .stop = stop,
    .close_listener = close_listener,
};
