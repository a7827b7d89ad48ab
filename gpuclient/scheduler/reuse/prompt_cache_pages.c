/* Copies conversations between a sequence and the prompt cache's pages, in both directions at once. */
#include "scheduler/reuse/prompt_cache.h"

#include <string.h>

void open_pages(prompt_cache *s) {
    s->page_bytes = s->memory.bytes / PROMPT_CACHE_PAGES / sizeof(uint32_t) * sizeof(uint32_t);
    for (uint32_t page = 0; page < PROMPT_CACHE_PAGES; page++) s->next_page[page] = page + 1;
}

static uint8_t *page_data(const prompt_cache *s, uint32_t page) {
    return s->memory.data + page * s->page_bytes;
}

static uint32_t take_page(prompt_cache *s) {
    uint32_t page = s->first_free_page;
    s->first_free_page = s->next_page[page];
    s->used_pages++;
    return page;
}

/* Frees the chain's first page, or only steps past it. */
static void leave_page(prompt_cache *s, page_chain *rest, bool frees) {
    uint32_t page = rest->first_page;
    rest->first_page = s->next_page[page];
    rest->page_count--;
    if (!frees) return;
    s->next_page[page] = s->first_free_page;
    s->first_free_page = page;
    s->used_pages--;
}

void free_pages(prompt_cache *s, const shelved *item) {
    for (int kind = 0; kind < CHAIN_KINDS; kind++) {
        for (page_chain rest = item->chains[kind]; rest.page_count;) leave_page(s, &rest, true);
    }
}

uint32_t count_checkpoints(const conversation *c) {
    uint32_t count = 0;
    for (int i = 0; i < MOST_CHECKPOINTS; i++) count += c->checkpoints[i] != 0;
    return count;
}

static uint32_t pages_for(const prompt_cache *s, uint64_t bytes) {
    return (uint32_t)MIN(DIVIDE_UP(bytes, s->page_bytes), PROMPT_CACHE_PAGES);
}

uint32_t size_chains(const prompt_cache *s, shelved *item) {
    const model_sizes *sizes = &engine_plan(s->engine)->sizes;
    uint64_t token_bytes = item->held.token_count * (sizeof(uint32_t) + sizes->token_bytes);
    item->chains[CHAIN_SEQUENCE].page_count = pages_for(s, token_bytes + sizes->snapshot_bytes);
    item->chains[CHAIN_CHECKPOINTS].page_count = pages_for(s, count_checkpoints(&item->held) * sizes->snapshot_bytes);
    return item->chains[CHAIN_SEQUENCE].page_count + item->chains[CHAIN_CHECKPOINTS].page_count;
}

uint32_t prompt_cache_common_tokens(const prompt_cache *s, uint32_t item, const uint32_t *tokens, uint32_t count) {
    uint32_t page = s->items[item].chains[CHAIN_SEQUENCE].first_page, common = 0;
    count = MIN(count, s->items[item].held.token_count);
    for (; common < count; page = s->next_page[page]) {
        const uint32_t *saved = (const uint32_t *)page_data(s, page);
        for (size_t i = 0; i < s->page_bytes / sizeof *saved && common < count; i++, common++) {
            if (saved[i] != tokens[common]) return common;
        }
    }
    return common;
}

/* One chain is written while another of its kind is read. */
typedef struct {
    prompt_cache *prompt_cache;
    page_chain *written; /* or NULL */
    uint32_t written_page;
    uint64_t written_bytes;
    page_chain unread;
    uint64_t read_bytes;
    bool frees_read;
    bool has_failed;
    error *err;
} chain_swap;

static void copy_bytes(chain_swap *w, void *to, const void *from, uint64_t bytes, bool is_device) {
    if (!is_device) {
        memcpy(to, from, bytes);
    } else if (!w->has_failed) {
        w->has_failed = !engine_copy(w->prompt_cache->engine, to, from, bytes, w->err);
    }
}

static void write_bytes(chain_swap *w, const uint8_t *from, uint64_t bytes, bool is_device) {
    prompt_cache *s = w->prompt_cache;
    while (bytes) {
        uint64_t offset = w->written_bytes % s->page_bytes, size = MIN(bytes, s->page_bytes - offset);
        if (!offset) {
            uint32_t *link = w->written_bytes ? &s->next_page[w->written_page] : &w->written->first_page;
            *link = w->written_page = take_page(s);
        }
        copy_bytes(w, page_data(s, w->written_page) + offset, from, size, is_device);
        w->written_bytes += size;
        from += size;
        bytes -= size;
    }
}

static void read_bytes(chain_swap *w, uint8_t *to, uint64_t bytes, bool is_device) {
    prompt_cache *s = w->prompt_cache;
    while (bytes) {
        uint64_t offset = w->read_bytes % s->page_bytes, size = MIN(bytes, s->page_bytes - offset);
        copy_bytes(w, to, page_data(s, w->unread.first_page) + offset, size, is_device);
        if (offset + size == s->page_bytes) leave_page(s, &w->unread, w->frees_read);
        w->read_bytes += size;
        to += size;
        bytes -= size;
    }
}

/* Each page's worth at `data` is saved just before it is overwritten. */
static void swap_bytes(chain_swap *w, uint8_t *data, uint64_t leaving_bytes, uint64_t entering_bytes, bool is_device) {
    uint64_t page_bytes = w->prompt_cache->page_bytes;
    for (uint64_t at = 0; at < MAX(leaving_bytes, entering_bytes); at += page_bytes) {
        if (at < leaving_bytes) write_bytes(w, data + at, MIN(leaving_bytes - at, page_bytes), is_device);
        if (at < entering_bytes) read_bytes(w, data + at, MIN(entering_bytes - at, page_bytes), is_device);
    }
}

static uint64_t id_bytes(const shelved *item) {
    return item ? item->held.token_count * sizeof(uint32_t) : 0;
}

static uint64_t part_bytes(sequence_part part, const shelved *item) {
    if (!item) return 0;
    return part.token_bytes ? item->held.token_count * part.token_bytes : part.sequence_bytes;
}

static void swap_sequence(chain_swap *w, const prompt_cache_move *m) {
    swap_bytes(w, (uint8_t *)m->c->tokens, id_bytes(m->leaving), id_bytes(m->entering), false);
    sequence_part part;
    for (uint32_t i = 0; engine_find_part(w->prompt_cache->engine, m->sequence, i, &part); i++)
        swap_bytes(w, part.data, part_bytes(part, m->leaving), part_bytes(part, m->entering), true);
}

/* The place of the snapshot at `position`; or, for 0, the first place that is not in `used_mask`. */
static uint32_t find_snapshot(const conversation *c, uint32_t position, uint64_t used_mask) {
    uint32_t at = 0;
    while (used_mask >> at & 1 || (position && c->checkpoints[at] != position)) at++;
    return at;
}

/* The nth snapshot to enter takes the place of the nth to leave. */
static void swap_checkpoints(chain_swap *w, const prompt_cache_move *m) {
    uint64_t bytes = engine_plan(w->prompt_cache->engine)->sizes.snapshot_bytes, used_mask = 0;
    uint32_t entered[MOST_CHECKPOINTS] = {0};
    for (int n = 0; n < MOST_CHECKPOINTS; n++) {
        uint32_t leaving = m->leaving ? m->leaving->held.checkpoints[n] : 0;
        uint32_t entering = m->entering ? m->entering->held.checkpoints[n] : 0;
        if (!leaving && !entering) break;
        uint32_t at = find_snapshot(m->c, leaving, used_mask);
        used_mask |= (uint64_t)1 << at;
        entered[at] = entering;
        swap_bytes(w, m->c->snapshots + at * bytes, leaving ? bytes : 0, entering ? bytes : 0, false);
    }
    if (m->entering) memcpy(m->c->checkpoints, entered, sizeof entered);
}

static bool swap_chains(prompt_cache *s, const prompt_cache_move *m, int kind, error *err) {
    chain_swap w = {.prompt_cache = s, .frees_read = m->frees_entering, .err = err};
    if (m->leaving) w.written = &m->leaving->chains[kind];
    if (m->entering) w.unread = m->entering->chains[kind];
    if (kind == CHAIN_SEQUENCE) {
        swap_sequence(&w, m);
    } else {
        swap_checkpoints(&w, m);
    }
    if (w.unread.page_count) leave_page(s, &w.unread, w.frees_read); /* the last, which was not full */
    return !w.has_failed;
}

/* Within a chain the pages in use only grow or only shrink. A chain that shrinks goes first, so that they never pass
 * the larger of their counts before and after, by more than SPARE_PAGES. */
bool move_conversations(prompt_cache *s, const prompt_cache_move *move, error *err) {
    bool has_fewer_checkpoints = move->leaving && move->entering &&
                                 count_checkpoints(&move->leaving->held) < count_checkpoints(&move->entering->held);
    bool first_ok = swap_chains(s, move, has_fewer_checkpoints ? CHAIN_CHECKPOINTS : CHAIN_SEQUENCE, err);
    bool second_ok = swap_chains(s, move, has_fewer_checkpoints ? CHAIN_SEQUENCE : CHAIN_CHECKPOINTS, err);
    if (move->entering) move->c->token_count = move->entering->held.token_count;
    return first_ok && second_ok;
}
