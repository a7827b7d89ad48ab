/* How many ubatches of a prompt go through the layers together. Beyond one ubatch's workspace, a span needs what each
 * ubatch carries between layers, and room to hold a layer's absent experts, or two. */
#include "engine/plan/internal.h"

/* By then the copies take a small part of the arithmetic's time, and a longer span only keeps other long prompts
 * waiting.
 */
enum { USUAL_SPAN_TOKENS = 16384 };
/* Where a whole layer cannot be held, more ubatches save more than the last experts would. */
enum { CARRY_SHARE_DIVISOR = 4 };

static uint64_t wanted_ubatches(const plan *p) {
    uint64_t ubatch = p->model.ubatch_tokens;
    uint64_t tokens = is_automatic(p->settings.batch_tokens) ? USUAL_SPAN_TOKENS : p->settings.batch_tokens.value;
    return MIN(tokens / ubatch, DIVIDE_UP(p->model.context, ubatch));
}

void add_span_pool(plan *p, const catalog *c, memory_tier where, uint64_t left_bytes) {
    uint64_t ubatch_count = wanted_ubatches(p), carry_bytes = p->sizes.carry_bytes;
    if (ubatch_count < 2 || !experts_copy_in_prefill(&p->experts)) return;
    uint64_t layer_bytes = c->largest_expert_bytes * c->expert_count;
    uint64_t held_bytes = layer_bytes * (p->budget.is_gpu ? 2 : 1);
    uint64_t lent_bytes =
        experts_measure(&p->experts).cache_bytes + p->experts.spare_bytes - p->sizes.prefill_workspace_bytes;
    /* Memory of its own is taken only for one who asks for long spans. */
    uint64_t room_bytes = lent_bytes + (is_automatic(p->settings.batch_tokens) ? 0 : left_bytes / 256 * 256);

    uint64_t carried_bytes = MAX(room_bytes - MIN(layer_bytes, room_bytes), room_bytes / CARRY_SHARE_DIVISOR);
    ubatch_count = MIN(ubatch_count, carried_bytes / carry_bytes);
    if (ubatch_count < 2 || room_bytes - ubatch_count * carry_bytes < c->largest_expert_bytes) return;
    uint64_t bytes = MIN(ubatch_count * carry_bytes + held_bytes, room_bytes);
    lent_bytes = MIN(lent_bytes, bytes);
    p->experts.spare_bytes += bytes - lent_bytes;
    p->span_tokens = (uint32_t)ubatch_count * p->model.ubatch_tokens;
    add_pool(p, "span", where, bytes - lent_bytes, "%u prompt tokens go layer by layer, and borrow up to %s more",
             p->span_tokens, size_format(lent_bytes).text);
}
