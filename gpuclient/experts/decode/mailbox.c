#include "experts/decode/mailbox.h"

_Static_assert((int)MOST_USES <= (int)WIRE_MOST_USES, "a layer's misses must fit one request");

bool mailbox_has_request(const mailbox_host *m) {
    return __atomic_load_n(&m->box->request, __ATOMIC_ACQUIRE) != __atomic_load_n(&m->box->reply, __ATOMIC_ACQUIRE);
}

static bool is_hinted(const wire_compute *request, uint32_t expert) {
    for (uint32_t i = 0; i < request->hint_count; i++) {
        if (request->hints[i].expert == expert) return true;
    }
    return false;
}

/* Rank by rank, so that the best predictions of every token come first. */
static void add_hints(const mailbox_host *m, wire_compute *request) {
    const catalog *c = m->catalog;
    uint32_t next = c->layers[request->layer].next_expert_layer;
    if (next >= c->layer_count || !source_has_same_daemon(m->source, request->layer, next)) return;
    const uint8_t *const *cached = m->cached + (size_t)next * c->expert_count;
    for (uint32_t rank = 0; rank < m->top_k; rank++) {
        for (uint32_t token = 0; token < request->token_count; token++) {
            if (request->hint_count == WIRE_MOST_HINTS) return;
            uint32_t expert = m->hint_ids[token * m->top_k + rank];
            if (cached[expert] || is_hinted(request, expert)) continue;
            request->hints[request->hint_count++] = (wire_hint){.layer = next, .expert = expert};
        }
    }
}

static bool send_computes(const mailbox_host *m, error *err) {
    const mailbox *box = m->box;
    wire_compute request = {.layer = box->layer, .token_count = box->token_count, .use_count = box->compute_count};
    for (uint32_t i = 0; i < box->compute_count; i++)
        request.uses[i] = (wire_use){.expert = box->computes[i].expert, .token = box->computes[i].token};
    if (m->hint_ids) add_hints(m, &request);
    return source_begin_compute(m->source, &request, err);
}

bool mailbox_begin_answer(mailbox_host *m, error *err) {
    const mailbox *box = m->box;
    m->start_ns = clock_now_ns();
    for (uint32_t i = 0; i < box->fetch_count; i++) {
        uint8_t *staging = m->staging + i * m->catalog->largest_expert_bytes;
        if (!source_read_expert(m->source, box->layer, box->fetches[i], staging, err)) return false;
    }
    if (box->compute_count && !send_computes(m, err)) return false;
    m->times.blocked_ns += clock_now_ns() - m->start_ns;
    return true;
}

bool mailbox_end_answer(mailbox_host *m, error *err) {
    mailbox *box = m->box;
    uint64_t wait_start_ns = clock_now_ns();
    if (box->compute_count && !source_end_compute(m->source, err)) return false;
    uint64_t end_ns = clock_now_ns();
    m->times.count++;
    m->times.total_ns += end_ns - m->start_ns;
    m->times.blocked_ns += end_ns - wait_start_ns;
    __atomic_store_n(&box->reply, box->request, __ATOMIC_RELEASE);
    return true;
}

answer_times mailbox_take_times(mailbox_host *m) {
    answer_times times = m->times;
    m->times = (answer_times){0};
    return times;
}
