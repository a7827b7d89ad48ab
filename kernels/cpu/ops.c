/* The ops that work token by token, and the table. What is not worth vector code goes to the reference. */
#include "cpu/kernels.h"

typedef struct {
    const vector_kernels *kernels;
    activation out;
    const float *in, *other; /* the norm's weight, the gate's `up`, or the streams' gates */
    float epsilon;
    act_fn kind;
    uint32_t other_stride, stream_count;
    const streams_args *streams;
    const merge_args *merge;
} token_work;

static void run_tokens(const op_batch *batch, thread_pool_task *task, token_work work) {
    const cpu_context *c = batch->context;
    work.kernels = c->kernels;
    if (c->kernels) thread_pool_run(c->workers, task, &work, batch->token_count);
}

static void pack_task(const void *argument, uint32_t token) {
    pack_token(((const token_work *)argument)->out, token);
}

void cpu_pack(const op_batch *batch, activation a) {
    run_tokens(batch, pack_task, (token_work){.out = a});
}

static void norm_task(const void *argument, uint32_t token) {
    const token_work *w = argument;
    size_t at = (size_t)token * w->out.width;
    if (w->other) {
        w->kernels->normalise(w->out.values + at, w->in + at, w->other, w->out.width, w->epsilon);
    } else {
        memcpy(w->out.values + at, w->in + at, w->out.width * sizeof(float));
    }
    pack_token(w->out, token);
}

static void norm(const op_batch *batch, activation out, const float *in, const float *weight, float epsilon) {
    run_tokens(batch, norm_task, (token_work){.out = out, .in = in, .other = weight, .epsilon = epsilon});
}

static void gate_task(const void *argument, uint32_t token) {
    const token_work *w = argument;
    size_t at = (size_t)token * w->out.width;
    w->kernels->gate(w->out.values + at, w->kind, w->in + at, w->other + (size_t)token * w->other_stride, w->out.width);
    pack_token(w->out, token);
}

static void gate(const op_batch *batch, activation out, act_fn kind, const float *gates, const float *up,
                 uint32_t up_stride) {
    run_tokens(batch, gate_task,
               (token_work){.out = out, .kind = kind, .in = gates, .other = up, .other_stride = up_stride});
}

static void norm_streams_task(const void *argument, uint32_t token) {
    const token_work *w = argument;
    w->kernels->norm_streams(w->out.values, w->streams, token);
    pack_token(w->out, token);
}

static void norm_streams(const op_batch *batch, activation out, const streams_args *args) {
    run_tokens(batch, norm_streams_task, (token_work){.out = out, .streams = args});
}

static void mix_streams_task(const void *argument, uint32_t token) {
    const token_work *w = argument;
    size_t at = (size_t)token * w->out.width, count = w->stream_count;
    w->kernels->mix_streams(w->out.values + at, w->in + at * count, w->other + at * count, count, w->out.width);
    pack_token(w->out, token);
}

static void mix_streams(const op_batch *batch, activation out, const float *streams, const float *gates,
                        uint32_t count) {
    run_tokens(batch, mix_streams_task, (token_work){.out = out, .in = streams, .other = gates, .stream_count = count});
}

static void merge_task(const void *argument, uint32_t token) {
    const token_work *w = argument;
    w->kernels->merge(w->merge, token);
}

static void merge(const op_batch *batch, const merge_args *args) {
    run_tokens(batch, merge_task, (token_work){.merge = args});
}

typedef struct {
    const expert_copy *copies;
    uint64_t bytes;
} copy_work;

static void copy_task(const void *argument, uint32_t index) {
    const copy_work *w = argument;
    memcpy(w->copies[index].to, w->copies[index].from, w->bytes);
}

static void copy_experts(const op_batch *batch, queue on, const dispatch_state *state, uint32_t list, uint64_t bytes,
                         uint32_t layer) {
    (void)on, (void)layer;
    const cpu_context *c = batch->context;
    thread_pool_run(c->workers, copy_task, &(copy_work){state->copies[list], bytes}, state->copy_counts[list]);
}

const ops vector_ops = {
    .look_up = ref_look_up,
    .norm = norm,
    .add_norm = ref_add_norm,
    .multiply = vector_multiply,
    .gate = gate,
    .attention = vector_attention,
    .deltanet = vector_deltanet,
    .choose_blocks = vector_choose_blocks,
    .norm_streams = norm_streams,
    .mix_streams = mix_streams,
    .add_ngrams = ref_add_ngrams,
    .route = ref_route,
    .dispatch = ref_dispatch,
    .predict = ref_predict,
    .copy_experts = copy_experts,
    .expert_ffn = vector_expert_ffn,
    .merge = merge,
    .soft_cap = ref_soft_cap,
    .select = vector_select,
};
