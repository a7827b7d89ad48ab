/* Decides what is saved, and what gives way to it. */
#include "scheduler/reuse/prompt_cache.h"

#include <string.h>

enum { USABLE_PAGES = PROMPT_CACHE_PAGES - SPARE_PAGES };
/* An item is old once this share of its length has been saved after it. */
enum { AGEING_DIVISOR = 4 };

bool prompt_cache_open(prompt_cache *s, engine *e, error *err) {
    s->engine = e;
    uint64_t bytes = engine_plan(e)->settings.saved_bytes.value;
    if (bytes && !region_map_private(&s->memory, bytes, err)) return false;
    open_pages(s);
    return true;
}

void prompt_cache_close(prompt_cache *s) {
    region_unmap(&s->memory);
}

static uint32_t item_pages(const shelved *item) {
    return item->chains[CHAIN_SEQUENCE].page_count + item->chains[CHAIN_CHECKPOINTS].page_count;
}

static void unlist(prompt_cache *s, uint32_t item) {
    for (s->count--; item < s->count; item++) s->items[item] = s->items[item + 1];
}

/* 0 when there is none. */
static uint32_t checkpoint_before(const conversation *c, uint32_t limit) {
    uint32_t position = 0;
    for (int i = 0; i < MOST_CHECKPOINTS; i++) {
        if (c->checkpoints[i] < limit) position = MAX(position, c->checkpoints[i]);
    }
    return position;
}

/* Describes `c` with its latest checkpoints that fit. False when there is no room for the very latest, without which
 * its next turn could not use it. */
static bool fit_item(const prompt_cache *s, shelved *item, const conversation *c, uint32_t room_pages) {
    *item = (shelved){.held = {.owner = c->owner, .token_count = c->token_count, .stable_count = c->stable_count}};
    if (!s->page_bytes) return false;
    uint32_t *positions = item->held.checkpoints, count = count_checkpoints(c);
    for (uint32_t n = 0; n < count; n++) positions[n] = checkpoint_before(c, n ? positions[n - 1] : UINT32_MAX);
    while (size_chains(s, item) > room_pages) {
        if (count <= 1) return false;
        positions[--count] = 0;
    }
    return true;
}

/* The first item that is old, or else the shortest. So a few short requests do not cost a long conversation. */
static uint32_t choose_victim(const prompt_cache *s, uint32_t kept) {
    uint32_t shortest = NOT_SHELVED;
    for (uint32_t i = 0; i < s->count; i++) {
        uint32_t token_count = s->items[i].held.token_count;
        if (i == kept) continue;
        if (s->items[i].later_tokens >= token_count / AGEING_DIVISOR) return i;
        if (shortest == NOT_SHELVED || token_count < s->items[shortest].held.token_count) shortest = i;
    }
    return shortest;
}

/* Never drops the request's item, whose index it updates. */
static void make_room(prompt_cache *s, const shelved *added, prompt_cache_request *request) {
    bool is_swap = request->item != NOT_SHELVED && !request->item_own_tokens;
    uint32_t freed_pages = is_swap ? item_pages(&s->items[request->item]) : 0;
    uint64_t dropped_tokens = 0;
    for (uint32_t i = 0; i < s->count; i++) s->items[i].later_tokens += added->held.token_count;
    while (s->count - is_swap == MOST_SHELVED || s->used_pages - freed_pages + item_pages(added) > USABLE_PAGES) {
        uint32_t victim = choose_victim(s, request->item);
        dropped_tokens += s->items[victim].held.token_count;
        free_pages(s, &s->items[victim]);
        unlist(s, victim);
        if (request->item != NOT_SHELVED && request->item > victim) request->item--;
    }
    if (dropped_tokens) log_line("--cache-ram is full, so %" PRIu64 " saved tokens were dropped", dropped_tokens);
}

static void report_unsaved(const prompt_cache *s, const conversation *c) {
    const plan *p = engine_plan(s->engine);
    bool is_off = !s->memory.bytes && (p->settings.saved_bytes.source || p->settings.has_one_conversation);
    if (is_off) return;
    log_line("notice: a conversation of %u tokens was not saved, so its next turn starts over; --cache-ram %" PRIu64
             " would hold it, and it is %" PRIu64,
             c->token_count, plan_saved_bytes(p, c->token_count, 1) / MIB, s->memory.bytes / MIB);
}

/* An item that is only copied stays, unless there is no room for both and it has less to lose than `c`. */
static bool plan_saving(prompt_cache *s, shelved *leaving, const conversation *c, prompt_cache_request *request) {
    bool keeps_item = request->item_own_tokens > 0;
    if (keeps_item && fit_item(s, leaving, c, USABLE_PAGES - item_pages(&s->items[request->item]))) return true;
    if (!fit_item(s, leaving, c, USABLE_PAGES)) {
        report_unsaved(s, c);
        return false;
    }
    if (!keeps_item) return true;
    log_line("--cache-ram is full, so %u tokens were not kept", MIN(request->item_own_tokens, c->token_count));
    if (request->item_own_tokens > c->token_count) return false;
    request->item_own_tokens = 0;
    return true;
}

bool prompt_cache_exchange(prompt_cache *s, uint32_t sequence, conversation *c, prompt_cache_request request,
                           error *err) {
    shelved leaving;
    prompt_cache_move move = {.sequence = sequence, .c = c};
    if (request.saves && plan_saving(s, &leaving, c, &request)) {
        make_room(s, &leaving, &request);
        move.leaving = &leaving;
    }
    if (request.item != NOT_SHELVED) {
        move.entering = &s->items[request.item];
        move.frees_entering = !request.item_own_tokens;
    }
    if (!move.leaving && !move.entering) return true;

    bool ok = move_conversations(s, &move, err);
    if (move.frees_entering) unlist(s, request.item);
    if (ok) {
        if (move.leaving) s->items[s->count++] = leaving;
        return true;
    }
    if (move.leaving) free_pages(s, &leaving);
    c->token_count = 0;
    memset(c->checkpoints, 0, sizeof c->checkpoints);
    return false;
}
