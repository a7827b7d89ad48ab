/* The table of fused ops that an architecture is written in. ref/ defines each one's result; cpu/ and cuda/ match it.
 *
 * Pointers are to memory that the device can reach, and argument structs are read during the call. An op is queued, and
 * never allocates, waits or reads back. Arrays are [tokens][...] and dense, 16-byte aligned, and widths are multiples
 * of 32. In decode, a token's result has the same bits whatever the batch, the threads or the card. */
#pragma once

#include "ops/dispatch.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MOST_PRODUCTS = 5, MOST_HEAD_WIDTH = 512, MOST_STATE_WIDTH = 128, MOST_CONV_TAPS = 8 };
enum { MOST_INDEX_HEADS = 16, MOST_INDEX_WIDTH = 128, MOST_CHOSEN_BLOCKS = 2048 };
enum { CANDIDATE_COUNT = 64, MOST_ADJUSTMENTS = 1024 };

/* Expert copies run on QUEUE_COPY beside the arithmetic. QUEUE_FILL refills the cache, outside any step. */
typedef enum { QUEUE_MAIN, QUEUE_COPY, QUEUE_FILL, QUEUE_COUNT } queue;

typedef struct {
    uint32_t sequence, position;
} token_position;

/* A GPU's kernels for long ubatches of a prompt, and for decode's attention. Each has a plain path to fall back on. */
enum { FAST_EXPERTS = 1, FAST_ATTENTION = 2, FAST_DELTANET = 4, FAST_SPLITS = 8 };

typedef struct ops ops;

/* A decode step has 1 to 16 tokens, each of another sequence, and may be captured once and replayed: its ops learn
 * places only from `positions`. A prompt ubatch has consecutive tokens of one sequence, and is never captured. */
typedef struct {
    const ops *ops;
    void *context; /* the back end's own */
    uint32_t token_count;
    bool is_prefill;
    const token_position *positions;
    token_position first; /* positions[0], for the host; only in a prompt */
    /* 0, or 1 + the layer whose reply did not come in time. While it is set, every op but copy_experts returns without
     * writing. Ops that run on the host never set or read it. */
    uint32_t *halt;
    void *scratch; /* for one op on QUEUE_MAIN at a time, as much as sizing_ops asks for; 256-byte aligned */
} op_batch;

/* A matrix's input: the floats, and their 8-bit form in a layout of the back end's own. An op that outputs an
 * activation writes both. */
typedef struct {
    float *values;
    void *packed; /* packed_bytes(width) for each token, 64-byte aligned */
    uint32_t width;
} activation;

static inline size_t packed_bytes(uint32_t width) {
    return (size_t)DIVIDE_UP(width, 256) * 448;
}

/* Rows as in the file. `data` is aligned as a block is (16 bytes for floats), and the aligned 16 bytes around any of
 * its bytes may be read. */
typedef struct {
    const uint8_t *data;
    uint32_t format, columns, rows;
} matrix;

static inline matrix expert_matrix(const expert_layout *layout, const uint8_t *expert, uint32_t part) {
    bool is_down = part == EXPERT_DOWN;
    matrix m = {expert + layout->offsets[part], layout->formats[part], is_down ? layout->ffn_width : layout->width,
                is_down ? layout->width : layout->ffn_width};
    return m;
}

/* What multiplies the result of the expert's gate or up matrix; or NULL. */
static inline const float *expert_scale(const expert_layout *layout, const uint8_t *expert, uint32_t part) {
    return layout->scales_offset ? (const float *)(expert + layout->scales_offset) + part : NULL;
}

/* y = (weights x) * scale + bias, rounded at each step; then out = y, or with a residual_scale other than 0,
 * out = fma(residual_scale, y, out). Rows may be any number, so here `out` is only 4-byte aligned. */
typedef struct {
    matrix weights;
    const float *bias; /* or NULL */
    float *out;
    float residual_scale;
    const float *scale; /* one float, or NULL */
} product;

/* For each row, out = (base + in / sqrt(mean(in^2) + epsilon) * weight) * scale. `out` may be `base` or `in`. */
typedef struct {
    float *out;
    const float *base, *in, *weight; /* base may be NULL */
    uint32_t width, rows_per_token;
    float epsilon, scale;
} add_norm_args;

/* [sequences][capacity][kv heads * head width], each in F16, Q8_0 or Q4_0. Position p is in row p % capacity, which the
 * caller makes large enough that a step never overwrites a key that it reads. The aligned 16 bytes around any
 * of its bytes may be read. */
typedef struct {
    uint8_t *keys, *values;
    uint32_t key_format, value_format, capacity;
} kv_cache;

/* Sparse attention. Block b is the `block_tokens` positions from b * block_tokens. A token's list holds up to
 * `most_blocks` of the blocks that end at or before it, ascending, and then the next block after those, of which it
 * sees the positions up to its own, if any. */
typedef struct {
    uint32_t *lists;                    /* [tokens][most_blocks + 1], only 4-byte aligned */
    uint32_t block_tokens, most_blocks; /* the second is up to MOST_CHOSEN_BLOCKS */
} block_choice;

typedef struct {
    uint32_t head_count, kv_head_count, head_width; /* the width is up to MOST_HEAD_WIDTH */
    uint32_t window; /* a token sees keys fewer than this many positions back; 0 for all */
    float scale, epsilon;
    bool is_gated;                /* each head of q is followed by its gate, whose sigmoid scales the output */
    bool normalises_values;       /* per head, with no weight */
    bool rope_pairs_are_adjacent; /* (2n, 2n + 1), or else (n, n + rope_pair_count) */
    uint32_t rope_pair_count;
    const float *rope_rates;      /* radians per position, for each pair */
    const float *q_norm, *k_norm; /* per head, before RoPE; or NULL */
    kv_cache kv;
    block_choice choice; /* all zeros for every key. Never with a window */
} attention_layer;

/* A block's key is the mean of its tokens' keys, then the norm, then RoPE at its first position. Its score for a token
 * is the sum over heads of max(0, query . key). */
typedef struct {
    /* Up to MOST_INDEX_HEADS, of up to MOST_INDEX_WIDTH, on one KV head. The cache has an F16 key for each block. */
    attention_layer heads;
    float *sums; /* [sequences][head width]: the keys so far of the last block that a token joined */
} index_layer;

/* Value head h reads key head h % key_head_count. Channels are the q heads, then the k heads, then the v heads. */
typedef struct {
    uint32_t key_head_count, value_head_count;
    uint32_t head_width, conv_taps; /* up to MOST_STATE_WIDTH; 2 to MOST_CONV_TAPS */
    float epsilon;
    const float *conv;                    /* [channels][conv_taps] */
    const float *decay_rate, *decay_bias; /* [value heads] */
    const float *norm;                    /* [head_width] */
    float *history;                       /* [sequences][conv_taps - 1][channels], oldest first */
    float *state;                         /* [sequences][value heads][key element][value element] */
    bool has_sigmoid_gate;                /* in place of silu */
} deltanet_layer;

/* `qkv` may be overwritten. A token at position 0 starts from zeros, whatever the history and state hold. */
typedef struct {
    float *qkv;
    const float *gate, *alpha, *beta;
} deltanet_inputs;

typedef enum {
    STREAMS_START, /* every stream becomes the branch */
    STREAMS_ADD,   /* stream = fma(2 * sigmoid(its gate), branch, stream) */
    STREAMS_KEEP
} stream_update;

/* Hyper-connections: a residual of several streams, to which a block's result is added by a gate for each. */
typedef struct {
    float *streams;      /* [tokens][count][width] */
    const float *branch; /* [tokens][width] */
    const float *gates;  /* [tokens][count], only 4-byte aligned */
    const float *weight; /* [count][width] */
    uint32_t count, width;
    stream_update update;
    float epsilon;
} streams_args;

/* With norms over each stream: v = ngram_gate(key_norm(key) . query / sqrt(width)) * value, and
 * stream += v + silu(conv(conv_norm(v))). The last tap is the token's own, and positions before 0 hold zeros. */
typedef struct {
    uint32_t stream_count, width;
    uint32_t conv_taps, tap_spacing; /* at least 2, and at least 1 */
    float epsilon;
    const float *key_norm, *conv_norm; /* [channels], which are streams by width */
    const float *conv;                 /* [channels][conv_taps] */
    float *history; /* [sequences][(conv_taps - 1) * tap_spacing][channels], each a ring by position */
} ngram_layer;

/* Keys and queries are [tokens][channels], and values [tokens][width]. `keys` may be overwritten. */
typedef struct {
    float *keys;
    const float *queries, *values;
} ngram_inputs;

/* The top_k largest logits by ranking_key, best first, with the softmax of those alone as their weights. Any logit that
 * is not finite makes the token's weights NaN. */
typedef struct {
    uint32_t *ids;
    float *weights;
    const float *logits;
    const float *expert_scales; /* multiply the weights; or NULL */
    uint32_t expert_count, top_k;
} route_args;

/* Runs `*job_count` jobs, as arith.h defines. Row r reads token row_tokens[r] of `in`, and writes row r of `rows`. */
typedef struct {
    const expert_layout *layout;
    act_fn kind;
    const expert_job *jobs;
    const uint32_t *job_count;
    uint32_t most_jobs; /* a bound on *job_count that the host knows */
    uint32_t most_rows; /* the same, on the rows of one job */
    const uint32_t *row_tokens;
    activation in;
    activation inner; /* a row for each of `rows`, for the op's own use */
    float *rows;
} expert_ffn_args;

/* y starts at 0 and takes fma(weight, output, y) in router order, then fma(sigmoid(shared_gate) or 1, shared, y).
 * `out` is then set as in a product. */
typedef struct {
    float *out;
    float residual_scale;
    uint32_t width, top_k;
    const float *const *use_outputs; /* may point into pinned memory that the host has just written */
    const float *weights;
    const float *shared, *shared_gate; /* either may be NULL */
} merge_args;

/* See adjusted_logit. */
typedef struct {
    uint32_t token;
    float bias, repeat, subtract;
} logit_adjustment;

typedef struct {
    uint32_t count;
    logit_adjustment items[MOST_ADJUSTMENTS]; /* by ascending token */
} adjustment_list;

typedef struct {
    uint32_t token;
    float logit;
} candidate;

struct ops {
    /* out = row tokens[t] of `table`, decoded exactly, times scale. */
    void (*look_up)(const op_batch *batch, float *out, const matrix *table, const uint32_t *tokens, float scale);
    /* out = in / sqrt(mean(in^2) + epsilon) * weight. With a NULL weight, out = in. */
    void (*norm)(const op_batch *batch, activation out, const float *in, const float *weight, float epsilon);
    void (*add_norm)(const op_batch *batch, const add_norm_args *args);
    /* 1 to MOST_PRODUCTS matrices of any formats on one input, as arith.h defines. A prompt may round differently. */
    void (*multiply)(const op_batch *batch, const product *products, uint32_t count, activation in);
    /* out = gated_product(gate, up). A token's row of `up` starts every `up_stride` floats. */
    void (*gate)(const op_batch *batch, activation out, act_fn kind, const float *gate, const float *up,
                 uint32_t up_stride);
    /* Norms, RoPE, the store into the cache, and causal attention. `q` may be overwritten. `v` may be `k`. With both
     * NULL, another layer has stored this step's keys already. */
    void (*attention)(const op_batch *batch, activation out, const attention_layer *layer, float *q, const float *k,
                      const float *v);
    /* Convolution, the gated delta rule, and the norm gated by silu(gate). */
    void (*deltanet)(const op_batch *batch, activation out, const deltanet_layer *layer, const deltanet_inputs *in);
    /* Adds each token's key to its block, and lists its best blocks by ranking_key. `q` may be overwritten. */
    void (*choose_blocks)(const op_batch *batch, const block_choice *out, const index_layer *layer, float *q,
                          const float *k);
    /* Updates the streams. `out` is each of them under its own norm. */
    void (*norm_streams)(const op_batch *batch, activation out, const streams_args *args);
    /* out = the sum over `count` streams of stream * sigmoid(gate). Both are [tokens][count][width]. */
    void (*mix_streams)(const op_batch *batch, activation out, const float *streams, const float *gates,
                        uint32_t count);
    void (*add_ngrams)(const op_batch *batch, float *streams, const ngram_layer *layer, const ngram_inputs *in);

    void (*route)(const op_batch *batch, const route_args *args);
    /* Decode only: see dispatch.h. Posts a request when anything is staged or computed. */
    void (*dispatch)(const op_batch *batch, const dispatch_args *args);
    /* Decode only. `ids` are predictions for a later layer. Rank by rank, and token by token within one, each expert
     * within prediction_depth that is not cached, has a home and is not yet listed takes the ring's next slot and a
     * predicted copy.
     */
    void (*predict)(const op_batch *batch, const dispatch_args *args);
    /* Does one list of `layer`'s copies, each of `bytes`. Only a halt at an earlier layer stops it: a halt that comes
     * while it runs must not leave an owned slot half written. */
    void (*copy_experts)(const op_batch *batch, queue on, const dispatch_state *state, uint32_t list, uint64_t bytes,
                         uint32_t layer);
    void (*expert_ffn)(const op_batch *batch, const expert_ffn_args *args);
    /* Waits up to 50 ms for the reply to state->awaited, if any, and then halts. NULL where ops run on the host. */
    void (*await_reply)(const op_batch *batch, const dispatch_state *state, const mailbox *box, uint32_t layer);
    void (*merge)(const op_batch *batch, const merge_args *args);

    /* logits = cap * tanh(logits / cap), over [tokens][vocabulary]. Any vocabulary size, here and in select. */
    void (*soft_cap)(const op_batch *batch, float *logits, uint32_t vocabulary, float cap);
    /* Each token's CANDIDATE_COUNT best adjusted logits by ranking_key, best first. `logits` stays as it is, and has at
     * least that many. `lists` and `out` may be in pinned memory. The first candidate is +infinity exactly when one of
     * the token's logits is not finite. */
    void (*select)(const op_batch *batch, candidate *out, const float *logits, uint32_t vocabulary,
                   const adjustment_list *lists);
};

enum { WIDTH_UNIT = 32 };
#define OP_BIT(name) ((uint32_t)1 << offsetof(ops, name) / sizeof(void *))
#define WIDTH_BIT(width) ((uint32_t)1 << (width) / WIDTH_UNIT % 32)

/* What the CUDA ops would take: the most scratch of any, and at most so many kernels in all, if this is decode. */
typedef struct {
    uint64_t scratch_bytes;
    uint32_t kernel_count;

    /* What the start-up check must try. The widths, by WIDTH_BIT, are of attention's heads, of the sparse ones among
     * those, of DeltaNet's and of the index's. */
    uint32_t op_mask;
    uint32_t head_widths, sparse_head_widths, state_widths, index_widths;
    uint32_t key_format, value_format;
} op_needs;

/* Touches nothing but the op_needs at op_batch.context. Running a model on it sizes the workspace and the graphs with
 * no GPU. Pointers in the arguments are not followed. */
extern const ops sizing_ops;

#ifdef __cplusplus
}
#endif
