#include "service/state.h"

#include <malloc.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

enum { ACCEPT_RETRY_US = 100000 };
#define FIRST_CLIENT_WAIT_NS (10 * NS_PER_SECOND)
#define TRIMMING_NS (5 * NS_PER_SECOND) /* ZeroMQ frees a connection's buffers some time after it has ended */

/* With connections_lock held. Returns how many are left. */
static uint32_t join_ended(service *s) {
    uint32_t open_count = 0;
    for (connection *c = s->connections; c < s->connections + SERVICE_MOST_CONNECTIONS; c++) {
        if (c->link && c->has_ended) {
            pthread_join(c->thread, NULL);
            channel_close(c->link);
            c->link = NULL;
            s->last_leaving_ns = clock_now_ns();
        }
        open_count += c->link != NULL;
    }
    return open_count;
}

/* With connections_lock held. */
static bool start_connection(service *s, channel *link) {
    error why;
    if (join_ended(s) < SERVICE_MOST_CONNECTIONS) {
        connection *c = s->connections;
        while (c->link) c++;
        c->owner = s;
        c->link = link;
        c->client_id = 0;
        c->has_ended = false;
        s->has_admitted = true;
        if (pthread_create(&c->thread, NULL, serve_connection, c) == 0) return true;
        c->link = NULL;
        error_of_thread(&why);
        error_prefix(&why, "the daemon can take no more clients");
    } else {
        error_set(&why, "the daemon has reached its limit of %d connections", SERVICE_MOST_CONNECTIONS);
    }
    send_refusal(link, (wire_header){0}, &why);
    return false;
}

/* A client is accepted under the lock, so it is either served or, by a daemon on its way out, never accepted: it then
 * finds the endpoint absent and can start another. */
static void *accept_clients(void *argument) {
    const acceptor *a = argument;
    service *s = a->owner;
    while (listener_wait(a->listener)) {
        error err;
        pthread_mutex_lock(&s->connections_lock);
        bool is_refusing = s->is_refusing;
        channel *link = is_refusing ? NULL : listener_accept(a->listener, store_fd(s->experts), &err);
        if (link && !start_connection(s, link)) channel_close(link);
        pthread_mutex_unlock(&s->connections_lock);
        if (is_refusing) break;
        if (link) continue;
        log_line("a client was turned away: %s", err.message);
        usleep(ACCEPT_RETRY_US); /* we may be out of descriptors, until a client leaves */
    }
    return NULL;
}

static bool describe_model(service *s, error *err) {
    const catalog *c = s->catalog;
    const char *path = gguf_shard_path(c->file, 0);
    if (!c->expert_count)
        return error_set(err, "%s: this model has no experts, so it needs no daemon: run `expert` alone", path);
    if (!(s->model_path = realpath(path, NULL))) return error_from_errno(err, "%s", path);
    if (getrandom(&s->session, sizeof s->session, 0) < 0) return error_from_errno(err, "drawing a session id");
    s->file_identity = catalog_file_identity(c);
    return compute_check_formats(c, err) && catalog_fingerprint(c, &s->fingerprint, err);
}

static bool start_service(service *s, const service_config *config, error *err) {
    if (!describe_model(s, err)) return false;
    listener_config terms = {wire_message_limit(s->catalog), config->key, config->guests, config->guest_count};
    /* The endpoints come before the memory: claiming one waits until its last daemon has given that back. */
    for (uint32_t i = 0; i < config->endpoint_count; i++) {
        if (!(s->acceptors[i].listener = listener_open(config->endpoints[i], &terms, err))) return false;
    }
    if (!(s->experts = store_open(s->catalog, &config->experts, compute_bytes(s->catalog), err))) return false;
    if (!(s->computer = compute_create(s->catalog, s->experts, config->thread_count, err))) return false;
    s->start_ns = clock_now_ns();
    for (acceptor *a = s->acceptors; a < s->acceptors + config->endpoint_count; a++) {
        a->owner = s;
        a->has_thread = pthread_create(&a->thread, NULL, accept_clients, a) == 0;
        if (!a->has_thread) return error_of_thread(err);
    }
    return true;
}

service *service_open(const service_config *config, error *err) {
    service *s = alloc_zeroed(sizeof *s, err);
    if (!s) return NULL;
    s->catalog = config->catalog;
    s->config = *config;
    pthread_mutex_init(&s->connections_lock, NULL);
    if (start_service(s, config, err)) return s;
    service_close(s);
    return NULL;
}

void service_close(service *s) {
    if (!s) return;
    for (acceptor *a = s->acceptors; a < s->acceptors + SERVICE_MOST_ENDPOINTS; a++) {
        if (a->listener) listener_stop(a->listener);
        if (a->has_thread) pthread_join(a->thread, NULL);
    }
    for (connection *c = s->connections; c < s->connections + SERVICE_MOST_CONNECTIONS; c++) {
        if (!c->link) continue;
        channel_interrupt(c->link);
        pthread_join(c->thread, NULL);
        channel_close(c->link);
    }
    compute_destroy(s->computer);
    store_close(s->experts);
    for (int i = 0; i < SERVICE_MOST_ENDPOINTS; i++) listener_close(s->acceptors[i].listener);
    pthread_mutex_destroy(&s->connections_lock);
    free(s->model_path);
    free(s);
}

bool service_await_loading(service *s, error *err) {
    return store_await_loading(s->experts, err);
}

bool service_sweep(service *s, bool then_refuse) {
    pthread_mutex_lock(&s->connections_lock);
    bool is_idle = !join_ended(s) && (s->has_admitted || clock_now_ns() - s->start_ns > FIRST_CLIENT_WAIT_NS);
    s->is_refusing |= is_idle && then_refuse;
    bool has_freed = clock_now_ns() - s->last_leaving_ns < TRIMMING_NS;
    pthread_mutex_unlock(&s->connections_lock);
    if (has_freed) malloc_trim(0);
    return is_idle;
}
