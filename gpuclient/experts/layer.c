/* What a layer's experts need in decode and in prompts alike. */
#include "experts/internal.h"

expert_ffn_args ffn_args(const experts *x, const op_batch *batch, const experts_call *call) {
    return (expert_ffn_args){
        .layout = &call->catalog->layers[call->layer].layout,
        .act = x ? x->config.acts[call->layer] : (act_fn){0},
        .most_jobs = MIN(batch->token_count * call->top_k, call->catalog->expert_count),
        .most_rows = MIN(batch->token_count, MOST_JOB_ROWS),
        .in = call->in,
        .inner = call->inner,
        .rows = call->rows,
    };
}

void route_tokens(const op_batch *batch, const experts_call *call, uint32_t *ids) {
    batch->ops->route(batch, &(route_args){.ids = ids,
                                           .weights = call->weights,
                                           .logits = call->router.logits,
                                           .expert_count = call->catalog->expert_count,
                                           .top_k = call->top_k,
                                           .rule = *call->router.rule});
}

void predict_next_layer(const op_batch *batch, const experts_call *call, uint32_t *ids) {
    experts_call next = *call;
    next.router = call->next_router;
    next.weights += (size_t)batch->token_count * call->top_k;
    route_tokens(batch, &next, ids);
}

bool experts_wants_predictions(const experts *x, const op_batch *batch) {
    return !batch->is_prefill && (!x || x->is_predicting || x->sends_hints);
}

void experts_begin(experts *x, const op_batch *batch, arena *workspace, experts_call *call) {
    const catalog *c = call->catalog;
    uint32_t use_count = batch->token_count * call->top_k, ffn_width = c->layers[call->layer].layout.ffn_width;
    call->weights =
        arena_take(workspace, 2 * (uint64_t)use_count, sizeof(float)); /* the second half is for predictions */
    call->ids = arena_take(workspace, use_count, sizeof(uint32_t));
    call->rows = arena_take(workspace, use_count, sizeof(float) * c->width);
    call->inner.width = ffn_width;
    call->inner.values = arena_take(workspace, use_count, sizeof(float) * ffn_width);
    call->inner.packed = arena_take(workspace, use_count, packed_bytes(ffn_width));
    if (batch->is_prefill)
        call->prefill_tables = arena_take(workspace, 1, lay_out_prefill_tables(NULL, use_count, c->expert_count).bytes);

    if (!x) {
        expert_ffn_args bounds = ffn_args(x, batch, call);
        route_tokens(batch, call, call->ids);
        batch->ops->expert_ffn(batch, &bounds);
    } else if (batch->is_prefill) {
        run_prefill_layer(x, batch, call);
    } else {
        begin_decode_layer(x, batch, call);
    }
}

void experts_merge(experts *x, const op_batch *batch, const experts_call *call, merge_args merge) {
    if (!x) return;
    if (!batch->is_prefill) finish_decode_layer(x, batch, call);
    if (x->has_failed) return; /* the outputs' addresses may be unset */
    uint32_t use_count = batch->token_count * call->top_k;
    merge.width = x->catalog->width;
    merge.top_k = call->top_k;
    merge.weights = call->weights;
    merge.use_outputs =
        batch->is_prefill
            ? lay_out_prefill_tables(call->prefill_tables, use_count, x->catalog->expert_count).use_outputs
            : x->device.dispatch->use_outputs;
    batch->ops->merge(batch, &merge);
}
