#include "experts/source/fetcher.h"

#include "base/thread.h"
#include "experts/layout.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define CHUNK_NS 250000.0
#define LEAST_CHUNK_BYTES (16 * KIB)
#define QUIET_NS (100 * NS_PER_MS) /* with no request for so long, the link is the fetcher's */
enum { REST_FACTOR = 3 };

typedef enum { ORDER_FREE, ORDER_PLACED, ORDER_ARRIVED, ORDER_TAKEN } order_state;

typedef struct {
    order_state state;
    uint64_t number; /* older orders have lower ones */
    fetched_expert wanted;
} order;

struct fetcher {
    fetcher_config config;
    pthread_t thread;
    atomic_bool is_stopping, has_open_request;
    _Atomic uint64_t last_request_ns;

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t wake;
    order orders[MOST_STAGING_SLOTS];
    uint64_t placed_count;
    bool has_failed;
    error failure;
};

static void rest(uint64_t ns) {
    nanosleep(&(struct timespec){.tv_nsec = (long)MIN(ns, QUIET_NS)}, NULL);
}

static bool fetch_paced(fetcher *f, fetched_expert wanted, error *err) {
    remote *daemon = fleet_background(f->config.daemons, wanted.layer);
    uint64_t bytes = f->config.catalog->layers[wanted.layer].layout.bytes;
    double byte_ns = f->config.costs[wanted.layer].copy_ns / (double)bytes;
    uint64_t chunk_bytes = MAX((uint64_t)(CHUNK_NS / byte_ns), LEAST_CHUNK_BYTES);
    for (uint64_t at = 0; at < bytes;) {
        while (f->has_open_request && !f->is_stopping) rest((uint64_t)CHUNK_NS);
        if (f->is_stopping) return error_set(err, "stopped");
        uint64_t last_request_ns = f->last_request_ns, start_ns = clock_now_ns();
        bool is_quiet = start_ns - last_request_ns > QUIET_NS;
        uint64_t size = is_quiet ? bytes - at : MIN(bytes - at, chunk_bytes);
        if (!remote_fetch_range(daemon, wanted.layer, wanted.expert, at, size, wanted.staging + at, err)) return false;
        at += size;
        uint64_t elapsed_ns = clock_now_ns() - start_ns;
        if (!is_quiet) rest(REST_FACTOR * MAX(elapsed_ns, (uint64_t)CHUNK_NS));
    }
    return true;
}

static order *oldest_order(fetcher *f, order_state state) {
    order *found = NULL;
    for (order *o = f->orders; o < f->orders + f->config.slot_count; o++) {
        if (o->state == state && (!found || o->number < found->number)) found = o;
    }
    return found;
}

static void *run_orders(void *argument) {
    fetcher *f = argument;
    pthread_mutex_lock(&f->lock);
    while (!f->is_stopping && !f->has_failed) {
        order *o = oldest_order(f, ORDER_PLACED);
        if (!o) {
            pthread_cond_wait(&f->wake, &f->lock);
            continue;
        }
        pthread_mutex_unlock(&f->lock);
        bool ok = fetch_paced(f, o->wanted, &f->failure);
        pthread_mutex_lock(&f->lock);
        if (ok) o->state = ORDER_ARRIVED;
        f->has_failed = !ok;
    }
    pthread_mutex_unlock(&f->lock);
    return NULL;
}

static void release(fetcher *f) {
    fleet_close_background(f->config.daemons);
    pthread_cond_destroy(&f->wake);
    pthread_mutex_destroy(&f->lock);
    free(f);
}

fetcher *fetcher_create(const fetcher_config *config, error *err) {
    fetcher *f = alloc_zeroed(sizeof *f, err);
    if (!f) return NULL;
    f->config = *config;
    pthread_mutex_init(&f->lock, NULL);
    pthread_cond_init(&f->wake, NULL);
    if (fleet_open_background(config->daemons, err) && thread_start(&f->thread, run_orders, f, err)) return f;
    release(f);
    return NULL;
}

void fetcher_destroy(fetcher *f) {
    if (!f) return;
    pthread_mutex_lock(&f->lock);
    f->is_stopping = true;
    pthread_cond_signal(&f->wake);
    pthread_mutex_unlock(&f->lock);
    fleet_interrupt_background(f->config.daemons);
    pthread_join(f->thread, NULL);
    release(f);
}

bool fetcher_order(fetcher *f, uint32_t layer, uint32_t expert) {
    pthread_mutex_lock(&f->lock);
    bool is_ordered = false;
    for (const order *o = f->orders; o < f->orders + f->config.slot_count; o++) {
        is_ordered |= o->state != ORDER_FREE && o->wanted.layer == layer && o->wanted.expert == expert;
    }
    order *o = is_ordered ? NULL : oldest_order(f, ORDER_FREE);
    if (o) {
        uint8_t *staging = f->config.staging + (o - f->orders) * f->config.catalog->largest_expert_bytes;
        o->state = ORDER_PLACED;
        o->number = ++f->placed_count;
        o->wanted = (fetched_expert){.layer = layer, .expert = expert, .staging = staging};
        pthread_cond_signal(&f->wake);
    }
    pthread_mutex_unlock(&f->lock);
    return is_ordered || o;
}

bool fetcher_take(fetcher *f, fetched_expert *arrived) {
    pthread_mutex_lock(&f->lock);
    order *o = oldest_order(f, ORDER_ARRIVED);
    if (o) {
        o->state = ORDER_TAKEN;
        *arrived = o->wanted;
    }
    pthread_mutex_unlock(&f->lock);
    return o != NULL;
}

bool fetcher_recycle(fetcher *f, error *err) {
    pthread_mutex_lock(&f->lock);
    for (order *o = f->orders; o < f->orders + f->config.slot_count; o++) {
        if (o->state == ORDER_TAKEN) o->state = ORDER_FREE;
    }
    bool has_failed = f->has_failed;
    pthread_mutex_unlock(&f->lock);
    if (has_failed) *err = f->failure;
    return !has_failed;
}

uint32_t fetcher_order_count(fetcher *f) {
    uint32_t count = 0;
    pthread_mutex_lock(&f->lock);
    for (const order *o = f->orders; o < f->orders + f->config.slot_count; o++) count += o->state != ORDER_FREE;
    pthread_mutex_unlock(&f->lock);
    return count;
}

void fetcher_give_way(fetcher *f, bool has_open_request) {
    f->last_request_ns = clock_now_ns();
    f->has_open_request = has_open_request;
}
