/* What each file of ops/ and card/ gives: its checks, and for the start-up check a check of each op. Private to this
 * module. */
#pragma once

#include "backend/check/rig.h"

#define NAMED(function)                                                                                                \
    { .name = #function, .run = (function) }

extern const check_case attention_checks[], chain_checks[], deltanet_checks[], dispatch_checks[], elementwise_checks[],
    expert_checks[], indexer_checks[], product_checks[], ranking_checks[], stream_checks[];
extern const check_case graph_checks[], halting_checks[], pinning_checks[], start_up_checks[];

/* A check runs the smallest scene that crosses its kernel's tiles. It is the checker's argument. */
typedef struct {
    const op_needs *needs;
    uint32_t format, head_width;
    scene_shape shape;
} op_check;

typedef void op_check_function(checker *ck);

op_check_function try_look_up, try_multiply, try_experts, try_norm, try_add_norm, try_gate, try_merge, try_soft_cap,
    try_chain, try_attention, try_sparse_attention, try_deltanet, try_choose_blocks, try_norm_streams, try_mix_streams,
    try_add_ngrams, try_route, try_select, try_dispatch, try_predict, try_copy_experts;
