/* What a layer's experts need in decode and in prompts alike. */
#include "experts/internal.h"

expert_ffn_args ffn_args(const experts *x, const step *s, const experts_call *call) {
    return (expert_ffn_args){
        .layout = &call->catalog->layers[call->layer].layout,
        .kind = x ? x->config.kind : NONLINEARITY_SILU,
        .most_jobs = MIN(s->token_count * call->top_k, call->catalog->expert_count),
        .most_rows = MIN(s->token_count, MOST_DECODE_TOKENS),
        .in = call->in,
        .inner = call->inner,
        .rows = call->rows,
    };
}

void route_tokens(const step *s, const experts_call *call, uint32_t *ids) {
    s->ops->route(s, &(route_args){ids, call->weights, call->router_logits, call->expert_scales,
                                   call->catalog->expert_count, call->top_k});
}

void guess_next_layer(const step *s, const experts_call *call, uint32_t *ids) {
    experts_call next = *call;
    next.router_logits = call->next_logits;
    next.expert_scales = NULL;
    next.weights += (size_t)s->token_count * call->top_k;
    route_tokens(s, &next, ids);
}

bool experts_wants_guesses(const experts *x, const step *s) {
    return !s->is_prompt && (!x || x->is_guessing || x->sends_hints);
}

void experts_begin(experts *x, const step *s, arena *workspace, experts_call *call) {
    const catalog *c = call->catalog;
    uint32_t use_count = s->token_count * call->top_k, ffn_width = c->layers[call->layer].layout.ffn_width;
    call->weights = arena_take(workspace, 2 * (uint64_t)use_count, sizeof(float)); /* the second half is for guesses */
    call->ids = arena_take(workspace, use_count, sizeof(uint32_t));
    call->rows = arena_take(workspace, use_count, sizeof(float) * c->width);
    call->inner.width = ffn_width;
    call->inner.values = arena_take(workspace, use_count, sizeof(float) * ffn_width);
    call->inner.packed = arena_take(workspace, use_count, packed_bytes(ffn_width));
    if (s->is_prompt)
        call->prompt_tables = arena_take(workspace, 1, lay_out_prompt_tables(NULL, use_count, c->expert_count).bytes);

    if (!x) {
        expert_ffn_args bounds = ffn_args(x, s, call);
        route_tokens(s, call, call->ids);
        s->ops->expert_ffn(s, &bounds);
    } else if (s->is_prompt) {
        run_prompt_layer(x, s, call);
    } else {
        begin_decode_layer(x, s, call);
    }
}

void experts_merge(experts *x, const step *s, const experts_call *call, merge_args merge) {
    if (!x) return;
    if (!s->is_prompt) finish_decode_layer(x, s, call);
    if (x->has_failed) return; /* the outputs' addresses may be unset */
    uint32_t use_count = s->token_count * call->top_k;
    merge.width = x->catalog->width;
    merge.top_k = call->top_k;
    merge.weights = call->weights;
    merge.use_outputs =
        s->is_prompt ? lay_out_prompt_tables(call->prompt_tables, use_count, x->catalog->expert_count).use_outputs
                     : x->device.dispatch->use_outputs;
    s->ops->merge(s, &merge);
}
