/* Answers the mailbox: sends COMPUTE to the daemon, and stages experts that the device cannot reach. Under a graph a
 * thread does this, and makes no CUDA calls. When it fails it gives no reply, so the step halts. */
#include "base/thread.h"
#include "experts/internal.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

_Static_assert((int)MOST_USES <= (int)WIRE_MOST_USES, "a layer's misses must fit one request");

struct mailbox_thread {
    experts *x;
    pthread_t thread;
    pthread_mutex_t lock; /* held while answering */
    pthread_cond_t wake;
    atomic_bool is_needed, is_stopping, has_failed;
    error failure;
};

bool has_open_request(const mailbox *box) {
    return __atomic_load_n(&box->request, __ATOMIC_ACQUIRE) != __atomic_load_n(&box->reply, __ATOMIC_ACQUIRE);
}

static bool is_hinted(const wire_compute *request, uint32_t expert) {
    for (uint32_t i = 0; i < request->hint_count; i++) {
        if (request->hints[i].expert == expert) return true;
    }
    return false;
}

/* Rank by rank, so that the best predictions of every token come first. */
static void add_hints(const experts *x, wire_compute *request) {
    const catalog *c = x->catalog;
    uint32_t layer = request->layer + 1, top_k = x->config.top_k;
    if (layer == c->layer_count || !c->layers[layer].has_experts) return;
    if (fleet_requests(x->daemons, layer) != fleet_requests(x->daemons, request->layer)) return;
    const uint8_t **cached = x->pinned.tables.cached + (size_t)layer * c->expert_count;
    for (uint32_t i = 0; i < request->token_count * top_k && request->hint_count < WIRE_MOST_HINTS; i++) {
        uint32_t expert = x->pinned.hint_ids[i % request->token_count * top_k + i / request->token_count];
        if (cached[expert] || is_hinted(request, expert)) continue;
        request->hints[request->hint_count].layer = layer;
        request->hints[request->hint_count++].expert = expert;
    }
}

static bool send_computes(experts *x, const mailbox *box, error *err) {
    wire_compute request = {box->layer, x->config.acts[box->layer], box->token_count, box->compute_count};
    for (uint32_t i = 0; i < box->compute_count; i++)
        request.uses[i] = (wire_use){box->computes[i].expert, box->computes[i].token};
    if (x->sends_hints) add_hints(x, &request);
    slice inputs = {(const char *)x->pinned.request_inputs, sizeof(float) * box->token_count * x->catalog->width};
    fetcher_give_way(x->fetcher, true);
    return remote_begin_compute(fleet_requests(x->daemons, box->layer), &request, &inputs, 1, err);
}

bool begin_answer(experts *x, error *err) {
    const mailbox *box = x->pinned.box;
    x->request_start_ns = clock_now_ns();
    for (uint32_t i = 0; i < box->fetch_count; i++) {
        uint8_t *staging = x->pinned.decode_staging + i * x->catalog->largest_expert_bytes;
        if (!stage_expert(x, box->layer, box->fetches[i], staging, err)) return false;
    }
    if (box->compute_count && !send_computes(x, box, err)) return false;
    x->stats.blocked_ns += clock_now_ns() - x->request_start_ns;
    return true;
}

bool end_answer(experts *x, error *err) {
    mailbox *box = x->pinned.box;
    uint64_t start_ns = clock_now_ns();
    if (box->compute_count && !remote_end_compute(fleet_requests(x->daemons, box->layer), x->pinned.reply_rows, err))
        return false;
    uint64_t end_ns = clock_now_ns();
    x->stats.requests++;
    x->stats.request_ns += end_ns - x->request_start_ns;
    x->stats.blocked_ns += end_ns - start_ns;
    __atomic_store_n(&box->reply, box->request, __ATOMIC_RELEASE);
    fetcher_give_way(x->fetcher, false);
    return true;
}

static void *watch_mailbox(void *argument) {
    mailbox_thread *c = argument;
    for (spinner idle = {0}; !c->is_stopping && !c->has_failed;) {
        bool has_request = has_open_request(c->x->pinned.box);
        if (!has_request && (spinner_turn(&idle) || c->is_needed)) continue;
        pthread_mutex_lock(&c->lock);
        if (has_request) {
            c->has_failed = !begin_answer(c->x, &c->failure) || !end_answer(c->x, &c->failure);
        } else if (!c->is_needed && !c->is_stopping) {
            pthread_cond_wait(&c->wake, &c->lock);
        }
        pthread_mutex_unlock(&c->lock);
        idle = (spinner){0};
    }
    return NULL;
}

mailbox_thread *mailbox_thread_create(experts *x, error *err) {
    mailbox_thread *c = alloc_zeroed(sizeof *c, err);
    if (!c) return NULL;
    c->x = x;
    pthread_mutex_init(&c->lock, NULL);
    pthread_cond_init(&c->wake, NULL);
    if (thread_start(&c->thread, watch_mailbox, c, err)) return c;
    free(c);
    return NULL;
}

void mailbox_thread_wake(mailbox_thread *c) {
    pthread_mutex_lock(&c->lock);
    c->is_needed = true;
    pthread_cond_signal(&c->wake);
    pthread_mutex_unlock(&c->lock);
}

void mailbox_thread_destroy(mailbox_thread *c) {
    if (!c) return;
    c->is_stopping = true;
    mailbox_thread_wake(c);
    pthread_join(c->thread, NULL);
    pthread_cond_destroy(&c->wake);
    pthread_mutex_destroy(&c->lock);
    free(c);
}

bool mailbox_thread_settle(mailbox_thread *c, error *err) {
    bool is_settled = false;
    for (spinner wait = {0}; !is_settled; spinner_turn(&wait)) {
        pthread_mutex_lock(&c->lock); /* a long wait sleeps here */
        is_settled = c->has_failed || !has_open_request(c->x->pinned.box);
        pthread_mutex_unlock(&c->lock);
    }
    c->is_needed = false;
    if (c->has_failed) *err = c->failure;
    return !c->has_failed;
}
