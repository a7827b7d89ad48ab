/* Private to this module. */
#pragma once

#include "experts/experts.h"
#include "experts/policy/cache.h"
#include "experts/policy/prefetch.h"

enum { MOST_FILLS = 32, MOST_TRANSFER_SLOTS = 8 };

/* Slots 0 to landing_slots lie at the front of the arena, and the others in its cache part. Any of them may be in the
 * ring, since an admission swaps a landing slot for the victim's. Item = expert * layer_count + the layer's place. */
typedef struct {
    pool_size size;
    cache *policy;
    uint8_t *front, *back;
    uint32_t layers[MOST_LAYERS];
    uint32_t ring_slots[MOST_LANDING_SLOTS];
    uint32_t first_lent_slot;
} slot_pool;

/* A copy into the cache that is not yet published. */
typedef struct {
    slot_pool *pool;
    uint32_t slot, item;
} pending_fill;

/* Laid out alike on the device and in pinned memory. */
typedef struct {
    uint32_t *halt; /* from here to `routes` goes up before a step, and from here to the end comes back after it */
    landing_ring *rings;
    uint32_t *routes; /* [layer][sequences * top_k] */
    uint8_t *end;
    const uint8_t **cached, **host_addresses; /* [layer][expert] */
    dispatch_state *dispatch;
} step_tables;

/* What the host works out for a layer of a prompt, also laid out alike in both places. */
typedef struct {
    uint32_t *group_job_counts, *row_tokens;
    expert_job *jobs;
    const float **use_outputs;
    uint64_t bytes;
} prefill_tables;

typedef struct {
    step_tables tables;
    mailbox *box;
    float *request_inputs, *reply_rows;
    uint8_t *decode_staging;   /* NULL unless a miss that is not pinned may be copied */
    uint8_t *transfer_staging; /* for prompts, and for fills from mapped memory */
    uint8_t *fetch_staging;    /* for the fetcher */
    uint32_t *hint_ids;        /* [tokens][top_k], predicted for the layer after the mailbox's */
    uint32_t *prefill_ids;
    float *prefill_weights;
    wire_weighted_use *summed_uses;
    void *prefill_tables;
} pinned_memory;

/* What the link to a daemon that shares no memory was measured to cost. */
typedef struct {
    double byte_ns;   /* of weights or activations, either way */
    double trip_ns;   /* a request that does nothing */
    double expert_ns; /* the daemon reads an expert for one token */
    double row_ns;    /* and for each further token */
} link_costs;

/* The absent experts of one layer that a span has brought. */
typedef struct {
    uint32_t layer, count;
    uint8_t *weights[MOST_EXPERTS]; /* or NULL */
    bool is_chosen[MOST_EXPERTS];   /* by any ubatch so far */
} held_layer;

typedef struct {
    uint8_t *room;
    uint64_t room_bytes;
    held_layer held[2]; /* at the room's start, and at its end */
    uint32_t end;       /* which of those the running layer has */
    uint32_t tokens_after;
    bool may_run_ahead;
} span_state;

typedef struct mailbox_thread mailbox_thread;
typedef struct fetcher fetcher;

struct experts {
    experts_config config;
    const catalog *catalog;
    backend *backend;
    fleet *daemons;
    region host_experts; /* all zeros unless the daemon shares its memory */
    bool *starts_pin;    /* for each expert in the order of their home: a pinned range starts there */
    link_costs costs[MOST_LAYERS];
    fetcher *fetcher; /* fills the cache where there is no home */
    uint64_t request_start_ns;
    bool has_failed;
    error failure;

    step_tables device;
    pinned_memory pinned;
    bool is_cached_table_stale;

    uint8_t *arena_end;
    slot_pool pools[MOST_POOLS];
    uint8_t pool_of[MOST_LAYERS], index_in_pool[MOST_LAYERS];
    pending_fill fills[MOST_FILLS];
    uint32_t fill_count;
    span_state span, paused_span;
    bool has_paused_span;

    uint32_t copy_share;
    double row_cost; /* a local daemon's time for each further token of an expert, as a share of the first's */
    bool may_stage, may_post, may_predict, sends_hints;
    mailbox_thread *mailbox_thread;
    bool is_capturing;
    uint32_t resumed_layer; /* 1 + the layer, until its merge is reached */

    prefetch_tuner tuner;
    bool is_predicting;     /* in the step that is running or being captured */
    uint64_t step_start_ns; /* 0 once the step has halted, which spoils its time */
    uint64_t degrading_state;
    dispatch_counts last_totals;
    experts_stats stats;
    expert_uses *uses;

    bool has_history, has_unsaved_uses;
    uint64_t fingerprint;
    uint32_t *earlier_uses; /* [layer][expert] */
};

/* sizes.c */
uint32_t prediction_limit(const experts_config *config);
uint32_t transfer_slot_count(const experts_config *config);
uint32_t request_row_count(const experts_config *config);
step_tables lay_out_step_tables(arena *a, const experts_config *config);
prefill_tables lay_out_prefill_tables(void *base, uint32_t use_count, uint32_t expert_count);
pinned_memory lay_out_pinned(arena *a, const experts_config *config);

/* pinning.c */
bool pin_host_experts(experts *x, error *err);
void unpin_host_experts(experts *x);

/* home.c */
bool is_pinned(const experts *x, uint32_t layer, uint32_t expert);
bool stage_expert(experts *x, uint32_t layer, uint32_t expert, uint8_t *staging, error *err);
/* Queues a copy to the device. One that is not pinned goes through the next transfer slot, counted in `*staged`. */
bool queue_expert_copy(experts *x, queue on, uint32_t layer, uint32_t expert, uint8_t *to, uint32_t *staged,
                       error *err);
/* Outside a step, on QUEUE_COPY: the kernel of a step's misses copies the layer's next `count` pinned experts from
 * `first` on, round and round, to its landing slots. At least one must be pinned. */
void list_landing_copies(experts *x, uint32_t layer, uint32_t first, uint32_t count);
void queue_landing_copies(experts *x, uint32_t layer);

/* slots.c */
bool create_pools(experts *x, uint8_t *memory, error *err);
uint8_t *slot_address(const slot_pool *p, uint32_t slot);
void note_use(experts *x, uint32_t layer, uint32_t expert, uint32_t tokens_ago);
void expect_uses(experts *x, uint32_t layer, uint32_t expert, uint64_t uses, uint64_t tokens);
void age_counts(experts *x, uint32_t tokens);
void admit_landed(experts *x);
bool start_fills(experts *x, bool may_evict, error *err);
void publish_fills(experts *x);
bool finish_fills(experts *x, error *err);
bool fill_cache(experts *x, error *err);
void upload_cached_table(experts *x);
/* Only when no fill is pending. */
uint8_t *lend_arena_end(experts *x, uint64_t bytes);
void reclaim_workspace(experts *x);

/* history.c. Before the cache is first filled. */
void load_history(experts *x);

/* mailbox_thread.c */
bool has_open_request(const mailbox *box);
bool begin_answer(experts *x, error *err);
bool end_answer(experts *x, error *err);
mailbox_thread *mailbox_thread_create(experts *x, error *err);
void mailbox_thread_destroy(mailbox_thread *c);
void mailbox_thread_wake(mailbox_thread *c);
/* Waits until any request is answered. Until the next mailbox_thread_wake, the caller may use the connection. */
bool mailbox_thread_settle(mailbox_thread *c, error *err);

/* fetcher.c. An order is placed, arrives in staging, is taken for a copy to the device, and ends with the next call of
 * fetcher_recycle, which may come only once that copy has finished. */
typedef struct {
    uint32_t layer, expert;
    const uint8_t *staging;
} fetched_expert;

fetcher *fetcher_create(experts *x, error *err);
void fetcher_destroy(fetcher *f);
/* Does nothing for an expert that is ordered already. False when there is no room. */
bool fetcher_order(fetcher *f, uint32_t layer, uint32_t expert);
bool fetcher_take(fetcher *f, fetched_expert *arrived);
/* Fails once a fetch has. */
bool fetcher_recycle(fetcher *f, error *err);
uint32_t fetcher_order_count(fetcher *f);
/* From the thread that holds the connections for requests. `f` may be NULL. */
void fetcher_give_way(fetcher *f, bool has_open_request);

/* link_costs.c */
bool measure_links(experts *x, error *err);
bool is_copying_a_miss_faster(const experts *x);
/* `fetch_count` is this ubatch's share of the copies, which later ubatches may use too. */
bool is_computing_a_ubatch_faster(const experts *x, uint32_t layer, uint32_t token_count, uint32_t expert_count,
                                  double fetch_count, uint32_t use_count);

/* tuning.c */
bool choose_copy_share(experts *x, error *err);
void start_predicting(experts *x);
uint32_t next_prediction_depth(const experts *x);
bool is_tuning_predictions(const experts *x);

/* decode.c */
void begin_decode_layer(experts *x, const op_batch *batch, const experts_call *call);
void finish_decode_layer(experts *x, const op_batch *batch, const experts_call *call);

/* span.c. All but the first need QUEUE_MAIN to have finished the last ubatch's experts. */
uint32_t ubatches_left(const experts *x); /* with the running one */
held_layer *enter_layer(experts *x, uint32_t layer);
/* Where to copy it, or NULL when there is no room. */
uint8_t *hold_expert(experts *x, held_layer *held, uint32_t expert);
bool copy_ahead(experts *x, error *err);

/* prompt.c. Rows are laid out by expert: the cached and held ones, then the absent, then the computed. */
typedef struct {
    prefill_tables host, device;
    uint32_t use_counts[MOST_EXPERTS], first_rows[MOST_EXPERTS];
    uint32_t absent[MOST_EXPERTS], computed[MOST_EXPERTS]; /* an expert for the daemon moves to the second list */
    uint8_t *destinations[MOST_EXPERTS];                   /* of the absent, in their order */
    uint32_t absent_count, computed_count, job_count, row_count, first_computed_row;
    uint32_t group_size; /* group 0 is the cached experts, and group g the absent ones from (g - 1) * group_size */
} prefill_layer;

void run_prefill_layer(experts *x, const op_batch *batch, const experts_call *call);

/* prompt_split.c. It leaves some absent only when the computed fit one request, to a daemon that shares its memory. */
void choose_computed(const experts *x, const op_batch *batch, const held_layer *held, prefill_layer *p);

/* prompt_compute.c. The daemon runs the computed experts, and the results go up on QUEUE_COPY. */
bool compute_absent(experts *x, const op_batch *batch, const experts_call *call, const prefill_layer *p, error *err);
/* Or the same one request at a time, for the rows from `first_row`. */
uint32_t most_request_rows(const experts *x);
bool begin_rows(experts *x, const op_batch *batch, const experts_call *call, const prefill_layer *p, uint32_t first_row,
                error *err);
bool end_rows(experts *x, const experts_call *call, const prefill_layer *p, uint32_t first_row, error *err);

/* layer.c */
expert_ffn_args ffn_args(const experts *x, const op_batch *batch, const experts_call *call);
void route_tokens(const op_batch *batch, const experts_call *call, uint32_t *ids);
void predict_next_layer(const op_batch *batch, const experts_call *call, uint32_t *ids);
