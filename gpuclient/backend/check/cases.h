/* What each file of ops/ and card/ gives: its checks, and a quick one of each op for the start-up. Private to this
 * module. */
#pragma once

#include "backend/check/rig.h"

#define NAMED(function)                                                                                                \
    { .name = #function, .run = (function) }

extern const check_case attention_checks[], chain_checks[], deltanet_checks[], dispatch_checks[], elementwise_checks[],
    expert_checks[], indexer_checks[], product_checks[], ranking_checks[], stream_checks[];
extern const check_case graph_checks[], halting_checks[], pinning_checks[], start_up_checks[];

/* The checker's argument in a start-up check, which runs the smallest scene that crosses its kernel's tiles. */
typedef struct {
    const op_needs *needs;
    uint32_t format, head_width;
    scene_shape shape;
} op_check;

typedef void op_check_function(checker *ck);

/* The op NAME has try_NAME. await_reply alone has none, since backend_check_mailbox tries it. */
#define DECLARE_OP_CHECK(name) op_check_function try_##name;
EACH_OP(DECLARE_OP_CHECK)
op_check_function try_chain, try_sparse_attention;
