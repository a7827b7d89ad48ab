/* The wait for the host's reply, and the halt that ends it. */
#include "backend/check/cases.h"

#include <pthread.h>
#include <time.h>

enum { LAYER = 5, REQUEST = 7, TOKENS = 3, WIDTH = 32, VALUES = TOKENS * WIDTH };

typedef struct {
    rig *r;
    dispatch_state *state;
    mailbox *box;
    float *logit, *before, *after;
    backend_graph *graph;
} waiter;

static void double_rows(const op_batch *batch, float *rows, const float *zeros) {
    add_norm_args a = {.out = rows,
                       .base = rows,
                       .in = zeros,
                       .weight = zeros,
                       .width = WIDTH,
                       .rows_per_token = 1,
                       .epsilon = 1,
                       .scale = 2};
    batch->ops->add_norm(batch, &a);
}

/* A graph of two kernels. One doubles each token's row of `before`, waits, and doubles those of `after`. The next caps
 * a logit at 1. */
static waiter capture_wait(checker *ck) {
    waiter w = {.r = rig_open(ck)};
    w.state = rig_pinned(w.r, sizeof *w.state);
    w.box = rig_pinned(w.r, sizeof *w.box);
    w.logit = rig_pinned(w.r, sizeof *w.logit);
    w.before = rig_pinned(w.r, VALUES * sizeof(float));
    w.after = rig_pinned(w.r, VALUES * sizeof(float));
    const float *zeros = rig_zeros(w.r, VALUES * sizeof(float));
    w.state->awaited = REQUEST;
    op_batch step = w.r->batch;
    step.token_count = TOKENS;
    ck->b->begin_capture(ck->b);
    double_rows(&step, w.before, zeros);
    ck->b->ops->await_reply(&step, &(await_reply_args){.state = w.state, .box = w.box, .layer = LAYER});
    double_rows(&step, w.after, zeros);
    ck->b->ops->soft_cap(&w.r->batch, &(soft_cap_args){.logits = w.logit, .vocabulary = 1, .cap = 1.0f});
    w.graph = rig_end_capture(w.r);
    return w;
}

static void reset_wait(const waiter *w, uint32_t halt) {
    *w->logit = 100.0f;
    for (int i = 0; i < VALUES; i++) w->before[i] = w->after[i] = 1.0f;
    rig_copy(w->r, w->r->batch.halt, &halt, sizeof halt);
}

static uint32_t read_halt(const waiter *w) {
    uint32_t halt;
    rig_copy(w->r, &halt, w->r->batch.halt, sizeof halt);
    REQUIRE(w->r->ck, *w->logit == (halt ? 100.0f : 1.0f));
    bool was_halted = halt && halt != 1 + LAYER;
    for (int i = 0; i < VALUES; i++) {
        REQUIRE(w->r->ck, w->before[i] == (was_halted ? 1.0f : 2.0f) && w->after[i] == (halt ? 1.0f : 2.0f));
    }
    return halt;
}

static uint32_t halt_after_run(const waiter *w, uint32_t halt) {
    reset_wait(w, halt);
    w->r->b->launch(w->r->b, w->graph);
    return read_halt(w);
}

static void *reply_soon(void *box) {
    nanosleep(&(struct timespec){.tv_nsec = 10 * NS_PER_MS}, NULL);
    __atomic_store_n(&((mailbox *)box)->reply, REQUEST, __ATOMIC_RELEASE);
    return NULL;
}

/* The thread starts first, since under a debugger or CUDA_LAUNCH_BLOCKING a launch returns only at its end. On a busy
 * machine it may miss one deadline through no fault of the mailbox. */
static void a_waiting_kernel_sees_a_reply(checker *ck) {
    enum { ATTEMPTS = 3 };
    waiter w = capture_wait(ck);
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        pthread_t thread;
        error err;
        w.box->reply = 0;
        reset_wait(&w, 0);
        REQUIRE(ck, pthread_create(&thread, NULL, reply_soon, w.box) == 0);
        ck->b->launch(ck->b, w.graph);
        bool has_run = ck->b->finish(ck->b, QUEUE_MAIN, &err);
        pthread_join(thread, NULL);
        check_call(ck, has_run, &err);
        if (!read_halt(&w)) return;
    }
    check_fail(ck, "a running kernel does not see the host's writes, so the host would step each layer");
}

static void a_computed_miss_goes_through_the_mailbox(checker *ck) {
    if (!backend_check_mailbox(ck->b)) check_fail(ck, "the graph did not merge the host's reply");
}

static void nothing_is_awaited_without_a_request(checker *ck) {
    waiter w = capture_wait(ck);
    w.state->awaited = 0;
    w.box->reply = REQUEST;
    uint64_t launches = ck->b->count(ck->b).kernel_launches;
    REQUIRE(ck, halt_after_run(&w, 0) == 0);
    REQUIRE(ck, ck->b->count(ck->b).kernel_launches == launches + 2);
}

static void an_old_reply_halts_the_step_and_the_right_one_lets_it_run_again(checker *ck) {
    waiter w = capture_wait(ck);
    w.box->reply = REQUEST - 1;
    REQUIRE(ck, halt_after_run(&w, 0) == 1 + LAYER);
    w.box->reply = REQUEST;
    REQUIRE(ck, halt_after_run(&w, 0) == 0);
}

static void a_later_wait_keeps_the_first_halt(checker *ck) {
    waiter w = capture_wait(ck);
    REQUIRE(ck, halt_after_run(&w, 2) == 2);
}

static void only_a_halt_at_an_earlier_layer_stops_a_copy(checker *ck) {
    rig *r = rig_open(ck);
    dispatch_state *state = rig_pinned(r, sizeof *state);
    uint8_t *from = rig_pinned(r, PAGE_BYTES), *to = rig_pinned(r, PAGE_BYTES);
    state->copy_counts[COPIES_PREDICTED] = 1;
    state->copies[COPIES_PREDICTED][0] = (expert_copy){.from = from, .to = to};
    for (uint32_t halted_layer = LAYER - 1; halted_layer <= LAYER + 1; halted_layer++) {
        memset(from, (int)halted_layer, PAGE_BYTES);
        rig_copy(r, r->batch.halt, &(uint32_t){1 + halted_layer}, sizeof(uint32_t));
        RUN(r, copy_experts,
            &(copy_experts_args){
                .on = QUEUE_COPY, .state = state, .list = COPIES_PREDICTED, .bytes = PAGE_BYTES, .layer = LAYER});
        REQUIRE(ck, to[PAGE_BYTES - 1] == (halted_layer < LAYER ? 0 : halted_layer));
    }
}

const check_case halting_checks[] = {
    NAMED(a_waiting_kernel_sees_a_reply),
    NAMED(a_computed_miss_goes_through_the_mailbox),
    NAMED(nothing_is_awaited_without_a_request),
    NAMED(an_old_reply_halts_the_step_and_the_right_one_lets_it_run_again),
    NAMED(a_later_wait_keeps_the_first_halt),
    NAMED(only_a_halt_at_an_earlier_layer_stops_a_copy),
    {0},
};
