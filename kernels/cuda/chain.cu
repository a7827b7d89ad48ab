/* The ops that take one block for a token: the wait, merge, the norms, gate, the router, dispatch and prediction.
 *
 * Each is bound by latency, and costs about as much as a launch. So in a step they are held back, and neighbours run
 * as the links of one kernel, with a barrier between two. A block takes its token through all the links, at its own
 * pace: chain_joins.c says which links allow that. Dispatch and prediction need every token, so they end a chain, in
 * the last block to arrive. In prefill a chain has one link. */
#include "cuda/chain_wait.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/merge.cuh"
#include "cuda/norm.cuh"
#include "cuda/ranking.cuh"

namespace {

enum : uint32_t { VERDICT_WORD, WAIT_TICKETS, PLACING_TICKETS };

/* A row that is wider than a block takes several. */
constexpr uint32_t GATE_COLUMNS = MOST_BLOCK_THREADS * QUAD;

DEVICE void gate_row(const gate_args &g) {
    uint32_t parts = DIVIDE_UP(g.out.width, GATE_COLUMNS);
    uint32_t column = blockIdx.x % parts * GATE_COLUMNS + threadIdx.x * QUAD;
    size_t token = blockIdx.x / parts;
    if (column >= g.out.width) return;
    float4 gates = load<float4>(g.gate + token * g.out.width + column);
    float4 ups = load<float4>(g.up + token * g.up_stride + column);
    store_activation(g.out, token, column, quad_gated(g.act, gates, ups));
}

/* Without a bound of 1, ptxas fits two blocks on some cards, and spills in the 32 registers that this leaves. */
__global__ void __launch_bounds__(MOST_BLOCK_THREADS, 1)
    run_chain(uint32_t *halt, op_chain chain, uint32_t token_count, uint32_t *tickets) {
    if (is_halted(halt)) return;
    bool is_alone = gridDim.x == 1;
    for (uint32_t i = 0; i < chain.link_count; i++) {
        if (i) sync_block();
        const chain_link &l = chain.links[i];
        if (!is_alone && is_placing(l.kind)) {
            if (!is_last_block(tickets + PLACING_TICKETS, gridDim.x)) return;
            is_alone = true;
        }
        switch (l.kind) {
        case LINK_WAIT:
            if (!await_or_halt(halt, l.wait, tickets + VERDICT_WORD, tickets + WAIT_TICKETS)) return;
            break;
        case LINK_MERGE:
            merge_row(l.merge);
            break;
        case LINK_NORM:
            norm_row(l.norm.out, l.norm.in, l.norm.weight, l.norm.epsilon);
            break;
        case LINK_ADD_NORM:
            add_norm_row(l.add_norm);
            break;
        case LINK_GATE:
            gate_row(l.gate);
            break;
        case LINK_ROUTE:
            route_token(l.route);
            break;
        case LINK_DISPATCH:
            placing::dispatch_uses(l.dispatch, token_count);
            break;
        case LINK_PREDICT:
            placing::predict_uses(l.dispatch, token_count);
            break;
        }
    }
}

template <typename T>
void add_link(const op_batch *batch, link_kind kind, launch_shape shape, T chain_link::*member, T arguments) {
    auto *context = static_cast<cuda_context *>(batch->context);
    held_ops &held = context->held;
    chain_link link;
    memset(&link, 0, sizeof link);
    link.kind = kind;
    link.*member = arguments;
    clear_padding(link.*member);
    bool is_chained = !batch->is_prefill && shape.blocks.x <= batch->token_count;
    if (!is_chained || !chain_may_join(&held, batch, &link)) cuda_launch_held(context);

    memcpy(&held.chain.links[held.chain.link_count++], &link, sizeof link);
    held.batch = *batch;
    held.block_count = MAX(held.block_count, shape.blocks.x);
    held.thread_count = MAX(held.thread_count, shape.threads);
    held.shared_bytes = MAX(held.shared_bytes, shape.shared_bytes);
    if (!is_chained) cuda_launch_held(context);
}

launch_shape block_per_row(uint32_t rows, uint32_t width) {
    return {rows, threads_for(width / QUAD, MOST_BLOCK_THREADS), sizeof(warp_results)};
}

void add_placing(const op_batch *batch, link_kind kind, const dispatch_args *a) {
    add_link(batch, kind, {1, MOST_USES, sizeof(placing::block_memory)}, &chain_link::dispatch, *a);
}

} // namespace

void cuda_launch_held(cuda_context *c) {
    if (c->held.chain.link_count == 0) return;
    held_ops held = c->held;
    memset(&c->held, 0, sizeof c->held);
    launch(&held.batch, "a chain of small ops", run_chain, {held.block_count, held.thread_count, held.shared_bytes},
           held.chain, held.batch.token_count, c->tickets);
}

void cuda_await_reply(const op_batch *batch, const await_reply_args *a) {
    add_link(batch, LINK_WAIT, {1, 1, sizeof(uint32_t)}, &chain_link::wait, *a);
}

void cuda_merge(const op_batch *batch, const merge_args *a) {
    add_link(batch, LINK_MERGE, block_per_row(batch->token_count, a->width), &chain_link::merge, *a);
}

void cuda_norm(const op_batch *batch, const norm_args *a) {
    add_link(batch, LINK_NORM, block_per_row(batch->token_count, a->out.width), &chain_link::norm, *a);
}

void cuda_add_norm(const op_batch *batch, const add_norm_args *a) {
    add_link(batch, LINK_ADD_NORM, block_per_row(batch->token_count * a->rows_per_token, a->width),
             &chain_link::add_norm, *a);
}

void cuda_gate(const op_batch *batch, const gate_args *a) {
    uint32_t block_count = batch->token_count * DIVIDE_UP(a->out.width, GATE_COLUMNS);
    add_link(batch, LINK_GATE, block_per_row(block_count, a->out.width), &chain_link::gate, *a);
}

void cuda_route(const op_batch *batch, const route_args *a) {
    add_link(batch, LINK_ROUTE, {batch->token_count, WARP, sizeof(route_memory)}, &chain_link::route, *a);
}

void cuda_dispatch(const op_batch *batch, const dispatch_args *a) {
    add_placing(batch, LINK_DISPATCH, a);
}

void cuda_predict(const op_batch *batch, const predict_args *a) {
    add_placing(batch, LINK_PREDICT, a);
}
