/* Small ops that are held back, to run as one kernel: see chain.cu. */
#pragma once

#include "ops/ops.h"

enum { MOST_LINKS = 5 };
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
