/* Accepts clients, gives each connection a thread, and closes those that have ended. */
#include "service/internal.h"

#include <unistd.h>

enum { ACCEPT_RETRY_US = 100000 };

uint32_t join_ended(service *s) {
    uint32_t open_count = 0;
    for (connection *c = s->connections; c < s->connections + SERVICE_MOST_CONNECTIONS; c++) {
        if (c->link && c->has_ended) {
            pthread_join(c->thread, NULL);
            channel_close(c->link);
            c->link = NULL;
            s->last_leaving_ns = clock_now_ns();
        }
        if (c->link) open_count++;
    }
    return open_count;
}

uint32_t count_connections(service *s) {
    pthread_mutex_lock(&s->connections_lock);
    uint32_t count = join_ended(s);
    pthread_mutex_unlock(&s->connections_lock);
    return count;
}

/* With connections_lock held. */
static bool start_connection(service *s, channel *link, error *err) {
    if (join_ended(s) == SERVICE_MOST_CONNECTIONS) {
        return error_set(err, "the daemon has reached its limit of %d connections", SERVICE_MOST_CONNECTIONS);
    }
    connection *c = s->connections;
    while (c->link) c++;
    c->owner = s;
    c->link = link;
    c->client_id = 0;
    c->has_ended = false;
    s->has_admitted = true;
    if (pthread_create(&c->thread, NULL, serve_connection, c) == 0) return true;
    c->link = NULL;
    error_of_thread(err);
    return error_prefix(err, "the daemon can take no more clients");
}

/* A client is accepted under the lock, so a daemon that is about to end either serves it or never accepts it. The
 * client then finds the endpoint absent, and can start another daemon. */
void *accept_clients(void *argument) {
    const acceptor *a = argument;
    service *s = a->owner;
    while (listener_wait(a->listener)) {
        error err;
        pthread_mutex_lock(&s->connections_lock);
        bool is_refusing = s->is_refusing;
        channel *link = is_refusing ? NULL : listener_accept(a->listener, store_fd(s->experts), &err);
        if (link && !start_connection(s, link, &err)) {
            send_refusal(link, (wire_header){0}, &err);
            channel_close(link);
        }
        pthread_mutex_unlock(&s->connections_lock);
        if (is_refusing) break;
        if (link) continue;
        log_line("a client was turned away: %s", err.message);
        usleep(ACCEPT_RETRY_US); /* we may be out of descriptors, until a client leaves */
    }
    return NULL;
}

void dismiss_clients(service *s) {
    for (acceptor *a = s->acceptors; a < s->acceptors + SERVICE_MOST_ENDPOINTS; a++) {
        if (a->listener) listener_stop(a->listener);
        if (a->has_thread) pthread_join(a->thread, NULL);
        a->has_thread = false;
    }
    for (connection *c = s->connections; c < s->connections + SERVICE_MOST_CONNECTIONS; c++) {
        if (c->link) channel_interrupt(c->link);
    }
}
