/* Small ops that are held back, to run as one kernel: see chain.cu. */
#pragma once

#include "ops/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MOST_LINKS = 6 };
typedef enum {
    LINK_WAIT,
    LINK_MERGE,
    LINK_NORM,
    LINK_ADD_NORM,
    LINK_GATE,
    LINK_ROUTE,
    LINK_DISPATCH,
    LINK_PREDICT
} link_kind;

/* These need all the tokens' routes. */
ARITH bool is_placing(link_kind kind) {
    return kind == LINK_DISPATCH || kind == LINK_PREDICT;
}

typedef struct {
    link_kind kind;
    union {
        await_reply_args wait;
        merge_args merge;
        norm_args norm;
        add_norm_args add_norm;
        gate_args gate;
        route_args route;
        dispatch_args dispatch; /* or a prediction */
    };
} chain_link;

typedef struct {
    uint32_t link_count;
    chain_link links[MOST_LINKS];
} op_chain;

/* All zeros when there are none. */
typedef struct {
    op_chain chain;
    op_batch batch;
    uint32_t block_count, thread_count;
    size_t shared_bytes;
} held_ops;

/* Whether a decode step's link, of at most one block for each token, may run in one kernel with those that are held. */
bool chain_may_join(const held_ops *held, const op_batch *batch, const chain_link *link);

#ifdef __cplusplus
}
#endif
