/* Runs a layer's routed experts, wherever they are: in the cache, copied in, or computed by the daemon. The result has
 * the same bits every way. One thread calls these; the module has threads of its own, which answer the device and fetch
 * weights. */
#pragma once

#include "backend/backend.h"
#include "experts/daemons/fleet.h"

enum { MOST_POOLS = 32 };

typedef enum { MISS_AUTO, MISS_COPY, MISS_COMPUTE } miss_mode;
typedef enum { PREFETCH_AUTO, PREFETCH_ON, PREFETCH_OFF } prefetch_mode;

/* ---- Sizes, as pure functions, for the plan. */

/* The slots for all experts of one size. */
typedef struct {
    uint64_t slot_bytes;
    uint32_t layer_count, landing_slots, cache_slots;
} pool_size;

typedef struct {
    const catalog *catalog;
    uint32_t top_k, sequence_count, ubatch_tokens;
    act_fn acts[MOST_LAYERS]; /* of each layer's experts */
    miss_mode miss;
    prefetch_mode prefetch;
    bool reads_in_place; /* no slots: the CPU computes on the daemon's memory, or leaves all to one that shares none */
    bool is_remote;      /* some daemon is reached over a network */
    bool keeps_history;  /* the cache starts from earlier runs' counts of use, and this run adds to them */
    bool degrades_predictions; /* to the quality of a trained model's, for measuring on a twin */
    uint64_t pin_bytes; /* the most of that memory to pin. At 0 it is not even mapped, and FETCH brings each copy */

    uint32_t pool_count;
    pool_size pools[MOST_POOLS];
    uint64_t spare_bytes; /* after the cache, for a prompt's workspace that is larger than it */
} experts_config;

typedef struct {
    uint64_t landing_bytes, cache_bytes, table_bytes; /* on the device */
    uint64_t pinned_bytes, heap_bytes;
    uint32_t cache_slots;
    uint32_t step_kernels; /* at most, beyond those that would run if every expert were a hit */
} experts_sizes;

/* Fills in the pools, with their landing slots and an empty cache. */
bool experts_list_pools(experts_config *config, error *err);
/* Gives each layer the same share of its experts: `per_layer` of them, or what `bytes` can hold. */
void experts_size_cache_by_count(experts_config *config, uint32_t per_layer);
void experts_size_cache_by_bytes(experts_config *config, uint64_t bytes);
experts_sizes experts_measure(const experts_config *config);
/* Pinned while the experts are, and then left to the driver. */
uint64_t experts_ballast_bytes(const catalog *c);
/* False where a prompt never moves an expert, and so has no use for spans. */
bool experts_copy_in_prefill(const experts_config *config);

/* ---- Life. */

typedef struct experts experts;

typedef struct {
    uint64_t uses, hits; /* in decode */
    uint64_t copied, computed, predicted, predictions_used, filled, evicted;
    uint64_t link_bytes, prefill_link_bytes; /* weights that went to the device, in decode and in prompts */
    uint64_t prefill_ahead_bytes;            /* the part of the latter that went a layer ahead */
    uint64_t prefill_computed;               /* uses that a daemon computed for a prompt */
    uint64_t requests, request_ns;           /* decode layers with a miss to answer, and the time until the answer */
    uint64_t blocked_ns;                     /* the part of that in which the answering thread did nothing else */
    uint64_t resumed_steps;
    uint64_t prediction_depth; /* in force now */
    uint64_t pinned_bytes;
    double copy_share;
    bool is_misread; /* the device saw other bytes in a pinned range, which ended the pinning */
} experts_stats;

/* One expert's totals, which wrap. Uses count prompts too, and misses only decode. */
typedef struct {
    uint32_t uses, misses;
    bool is_cached;
} expert_uses;

/* Takes all its memory from the back end, which keeps it. */
experts *experts_create(const experts_config *config, backend *b, error *err);
void experts_destroy(experts *x);
/* Pins the daemon's memory, fills the cache, and measures the two miss paths. The connections must outlast the back
 * end's pins. With `uses_graphs`, decode steps are to be captured; otherwise the host takes part in each layer. */
bool experts_connect(experts *x, fleet *daemons, bool uses_graphs, error *err);
/* Takes `uses_graphs` back, before the first step. */
void experts_step_from_host(experts *x);
/* Forgets a failed step or prompt, and lets go of the daemons and their memory. The cache stays. Steps captured before
 * must be captured again after the next experts_connect. */
bool experts_disconnect(experts *x, error *err);
/* Between steps: goes on filling the cache. `*has_more` is set while copies are on their way. */
bool experts_idle(experts *x, bool *has_more, error *err);
/* False when there was nothing new to save. A failure costs a notice, and ends the saving. */
bool experts_save_history(experts *x);
bool experts_shares_memory(const experts *x);
experts_stats experts_report(const experts *x);
/* Fills [layer][expert]. */
void experts_list_uses(const experts *x, expert_uses *out);

/* ---- A layer. `x` may be NULL under sizing_ops. A failure shows at the end of the step. */

/* A router, applied to the layer's input. */
typedef struct {
    const float *logits; /* [tokens][experts] */
    const routing *rule;
} router_output;

typedef struct {
    uint32_t layer, top_k;
    const catalog *catalog;
    activation in;
    router_output router;
    router_output next_router; /* of the catalog's next_expert_layer, when experts_wants_predictions; or all zeros */

    /* experts_begin takes these from the workspace. */
    float *weights, *rows;
    uint32_t *ids;
    activation inner;
    void *prefill_tables;
} experts_call;

bool experts_wants_predictions(const experts *x, const op_batch *batch);
void experts_begin(experts *x, const op_batch *batch, arena *workspace, experts_call *call);
/* Fills in the rest of `merge` from the call. */
void experts_merge(experts *x, const op_batch *batch, const experts_call *call, merge_args merge);

/* ---- Around the layers. */

/* For op_batch.halt. */
uint32_t *experts_halt_flag(const experts *x);
/* A step that acts on no prediction also makes none, and so is another graph. A large batch's step is so long that idle
 * predicting hardly shows, and there --prefetch auto saves the second graph's memory. */
typedef enum { STEP_PLAIN, STEP_PREDICTING, STEP_KINDS } step_kind;
enum { MOST_TOKENS_OF_BOTH_KINDS = 4 };

/* Between these two calls, layers are being captured. The first is false for a kind that will never be needed. */
bool experts_begin_capture(experts *x, step_kind kind, uint32_t token_count);
void experts_end_capture(experts *x);

step_kind experts_begin_step(experts *x, uint32_t token_count);
/* Waits for the device, and updates the cache. When `*must_resume` is set the step halted for a late reply, which is
 * here now: run all its layers once more, uncaptured, and call this again. */
bool experts_end_step(experts *x, uint32_t token_count, bool *must_resume, error *err);

/* Whether a span of several ubatches would be faster than each alone. */
bool experts_gain_from_span(const experts *x, uint32_t ubatch_count);
/* Empties the end of the cache, and returns `workspace_bytes` of it. Then the span's ubatches go through each layer in
 * turn. Another span may follow at once. */
void *experts_begin_span(experts *x, uint32_t token_count, uint64_t workspace_bytes, error *err);
/* Before each ubatch in each layer, with the tokens that follow it in the span. False once a layer has failed. */
bool experts_begin_ubatch(experts *x, uint32_t tokens_after);
/* Waits for the device, and takes the workspace back. */
bool experts_end_prefill(experts *x, error *err);
/* Waits for the device, but the span keeps its memory and the experts that it holds. Until it resumes, steps may run,
 * and spans of one ubatch, which get the same workspace. experts_resume_span returns that. */
bool experts_pause_span(experts *x, error *err);
void *experts_resume_span(experts *x, error *err);
