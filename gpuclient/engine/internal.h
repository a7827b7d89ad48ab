/* Private to this module. */
#pragma once

#include "engine/engine.h"

struct engine {
    engine_config config;
    gguf *file;
    catalog *catalog;
    plan plan;
    char budget_origin[96];
    uint64_t pending_bytes; /* the RAM that local daemons had yet to take when the plan was made */

    backend *backend;         /* NULL when only planning for a stated VRAM */
    backend *prefill_backend; /* the CPU with -tb threads, or NULL */
    bool uses_graphs;
    const char *given_up;                                /* as in engine_stats */
    backend_graph *graphs[STEP_KINDS][MOST_STEP_TOKENS]; /* by token count, less one */

    model *model;
    experts *experts; /* NULL in a dense model, as are the daemons */
    fleet *daemons;
    shared_key key;
    uint64_t pinged_ns, next_save_ns;
    void *prefill_workspace; /* a dense model's own */
    token_position *ubatch_positions;
    uint32_t positions[MOST_SEQUENCES];
};

/* device.c. Opens and checks the back end, and says what it may take. */
bool open_device(engine *e, const model_facts *facts, plan_budget *budget, error *err);

/* daemons.c. Does nothing when they are open already. */
bool open_daemons(engine *e, error *err);
bool connect_experts(engine *e, error *err);

/* passes.c */
bool check_room(const engine *e, uint32_t sequence, const uint32_t *tokens, size_t count, error *err);
model_input decode_input(engine *e, uint32_t token_count);

/* stepping.c. The first comes before the kernels' check, which a fault of early starts would mislead, and the second
 * after it, since it leans on those kernels. */
bool choose_stepping(engine *e, error *err);
bool check_mailbox(engine *e, error *err);
bool capture_graphs(engine *e, error *err);
