/* The choice of blocks for sparse attention. A run is the tokens of one sequence: a prompt's ubatch, or a decode token.
 *
 *   pool    a warp sums the keys of one block of tokens, in their order;
 *   score   a thread owns a block's key, and reads the queries from shared memory. Bound by VRAM bandwidth, so a prompt
 *           loads each key once for several tokens. In decode the grid covers a full cache, and idle blocks exit;
 *   list    a block of threads finds one token's lowest chosen score a byte at a time, by counting, and then writes
 *           the list in order. The counts are integers, so the order of the atomics cannot show. */
#include "cuda/head.cuh"

namespace {

constexpr uint32_t SCORE_THREADS = 128, HEAD_GROUP = 4, PROMPT_TOKENS = 4, LIST_THREADS = 256;
static_assert(sizeof(float) * PROMPT_TOKENS * MOST_INDEX_HEADS * MOST_INDEX_WIDTH <= 48 << 10, "the queries fit");
static_assert(MOST_STEP_TOKENS <= static_cast<uint32_t>(SCORED_TOKENS), "a decode step is one batch");

struct index_call {
    index_layer layer;
    block_choice choice;
    const token_position *positions;
    const float *q, *k;
    float *scores; /* [tokens][the cache's capacity] */
    uint32_t token_count;

    DEVICE size_t key_index(size_t sequence, uint32_t block) const {
        return sequence * layer.heads.kv.capacity + block;
    }
};

DEVICE void pool_block(const index_call &c, size_t first_token, uint32_t run_length, uint32_t block) {
    const attention_layer &l = c.layer.heads;
    token_position first = c.positions[first_token];
    uint32_t size = c.choice.block_tokens, start = block * size, run_end = first.position + run_length;
    float *head = shared_memory<head_memory>(),
          *sums = c.layer.sums + static_cast<size_t>(first.sequence) * l.head_width;
    for (uint32_t i = threadIdx.x; i < l.head_width; i += WARP) {
        float sum = start < first.position ? sums[i] : 0.0f;
        for (uint32_t position = MAX(start, first.position); position < least(start + size, run_end); position++) {
            sum += c.k[(first_token + position - first.position) * l.head_width + i];
        }
        if (start + size >= run_end) sums[i] = sum;
        head[i] = sum / static_cast<float>(size);
    }
    if (start + size > run_end) return;
    read_head(head, head, l, true, l.k_norm);
    rotate(head, l, start);
    encode_head<f16>(l.kv.keys, c.key_index(first.sequence, block), head, l.head_width);
    sync_warp();
}

/* The grid is a run's blocks but the last, by runs. The first block reads the sums that the last overwrites, so one
 * warp does both. */
__global__ void __launch_bounds__(WARP) pool_keys(uint32_t *halt, index_call c, uint32_t run_length) {
    if (is_halted(halt)) return;
    uint32_t first_token = blockIdx.y * run_length, position = c.positions[first_token].position;
    uint32_t first = position / c.choice.block_tokens, last = (position + run_length - 1) / c.choice.block_tokens;
    pool_block(c, first_token, run_length, first + blockIdx.x);
    if (blockIdx.x == 0 && last > first) pool_block(c, first_token, run_length, last);
}

/* Adds the heads from `first_head` to each token's score. `queries` is [TOKENS][heads][width]. */
template <uint32_t TOKENS>
DEVICE void score_heads(float (&scores)[TOKENS], const attention_layer &l, const float *queries, const uint8_t *key,
                        uint32_t first_head) {
    float dots[TOKENS][HEAD_GROUP] = {};
    for (uint32_t column = 0; column < l.head_width; column += UNIT_ELEMENTS) {
        float4 values[4];
        expand_unit<f16>(values, key, column / UNIT_ELEMENTS);
#pragma unroll
        for (uint32_t n = 0; n < TOKENS * HEAD_GROUP; n++) {
            uint32_t t = n / HEAD_GROUP, h = n % HEAD_GROUP;
            uint32_t at = (t * l.head_count + least(first_head + h, l.head_count - 1)) * l.head_width + column;
#pragma unroll
            for (size_t i = 0; i < 4; i++)
                dots[t][h] = quad_dot(load<float4>(queries + at + i * QUAD), values[i], dots[t][h]);
        }
    }
#pragma unroll
    for (uint32_t n = 0; n < TOKENS * HEAD_GROUP; n++) {
        uint32_t t = n / HEAD_GROUP, h = n % HEAD_GROUP;
        if (first_head + h < l.head_count) scores[t] += head_score(dots[t][h]);
    }
}

/* The grid is keys by groups of tokens of one sequence. A short group repeats its last token. With no count of
 * resident blocks, ptxas would spill to fit more of them. */
template <uint32_t TOKENS>
__global__ void __launch_bounds__(SCORE_THREADS, 2) score_blocks(uint32_t *halt, index_call c) {
    if (is_halted(halt)) return;
    const attention_layer &l = c.layer.heads;
    uint32_t first = blockIdx.y * TOKENS, last = least(first + TOKENS, c.token_count) - 1;
    uint32_t complete = complete_blocks(&c.choice, c.positions[last].position),
             token_width = l.head_count * l.head_width;
    if (complete <= c.choice.most_blocks || blockIdx.x * SCORE_THREADS >= complete) return;

    float *queries = &shared_memory<float>();
    for (uint32_t i = threadIdx.x * QUAD; i < TOKENS * token_width; i += SCORE_THREADS * QUAD) {
        size_t token = least(first + i / token_width, last);
        store(queries + i, load<float4>(c.q + token * token_width + i % token_width));
    }
    sync_block();
    uint32_t block = blockIdx.x * SCORE_THREADS + threadIdx.x;
    if (block >= complete) return;

    const uint8_t *key = l.kv.keys + c.key_index(c.positions[last].sequence, block) * bytes_of<f16>(l.head_width);
    float scores[TOKENS] = {};
    for (uint32_t head = 0; head < l.head_count; head += HEAD_GROUP) score_heads(scores, l, queries, key, head);
#pragma unroll
    for (uint32_t t = 0; t < TOKENS; t++) {
        if (first + t <= last) c.scores[static_cast<size_t>(first + t) * l.kv.capacity + block] = scores[t];
    }
}

/* The lowest chosen score, and how many blocks with just that score are chosen. */
struct cut_off {
    uint32_t level, tie_count;
};

struct list_memory {
    uint32_t counts[LIST_THREADS], ties[LIST_THREADS];
    cut_off found;
};
static_assert(LIST_THREADS == 256, "a thread for each value of a byte");

DEVICE uint32_t level_of(const float *scores, uint32_t block) {
    return static_cast<uint32_t>(ranking_key(load_constant<float>(scores + block), 0) >> 32);
}

DEVICE uint32_t sum_of(const uint32_t *counts, uint32_t first, uint32_t end) {
    uint32_t sum = 0;
#pragma unroll 8
    for (; first < end; first++) sum += counts[first];
    return sum;
}

DEVICE cut_off find_cut_off(list_memory &memory, const float *scores, uint32_t count, uint32_t wanted) {
    cut_off cut = {0, wanted}; /* its level is the bytes found so far */
    for (int shift = 24; shift >= 0; shift -= 8) {
        memory.counts[threadIdx.x] = 0;
        sync_block();
#pragma unroll 8
        for (uint32_t block = threadIdx.x; block < count; block += LIST_THREADS) {
            uint32_t leading = level_of(scores, block) >> shift;
            if (leading >> 8 == cut.level) atomic_increment(&memory.counts[leading & 255]);
        }
        sync_block();
        uint32_t own = memory.counts[threadIdx.x],
                 above = own ? sum_of(memory.counts, threadIdx.x + 1, LIST_THREADS) : 0;
        if (above < cut.tie_count && above + own >= cut.tie_count) {
            memory.found = {cut.level << 8 | threadIdx.x, cut.tie_count - above};
        }
        sync_block();
        cut = memory.found;
    }
    return cut;
}

/* A block of threads for each token. Each thread lists the chosen among consecutive blocks. */
__global__ void __launch_bounds__(LIST_THREADS) list_blocks(uint32_t *halt, index_call c) {
    if (is_halted(halt)) return;
    uint32_t complete = complete_blocks(&c.choice, c.positions[blockIdx.x].position);
    uint32_t *list = chosen_list(&c.choice, blockIdx.x);
    if (complete <= c.choice.most_blocks) {
        for (uint32_t block = threadIdx.x; block <= complete; block += LIST_THREADS) list[block] = block;
        return;
    }
    auto &memory = shared_memory<list_memory>();
    const float *scores = c.scores + static_cast<size_t>(blockIdx.x) * c.layer.heads.kv.capacity;
    cut_off cut = find_cut_off(memory, scores, complete, c.choice.most_blocks);

    uint32_t share = DIVIDE_UP(complete, LIST_THREADS), first = threadIdx.x * share,
             end = least(first + share, complete);
    uint32_t above = 0, ties = 0;
    bool is_broken = false;
    for (uint32_t block = first; block < end; block++) {
        uint32_t level = level_of(scores, block);
        above += level > cut.level;
        ties += level == cut.level;
        is_broken |= checked_logit(load_constant<float>(scores + block)) == INFINITY;
    }
    memory.counts[threadIdx.x] = above;
    memory.ties[threadIdx.x] = ties;
    if (threadIdx.x == 0) list[c.choice.most_blocks] = complete;
    sync_block();
    if (is_broken) mark_broken_choice(&c.choice, blockIdx.x);
    if (above + ties == 0) return;

    ties = sum_of(memory.ties, 0, threadIdx.x);
    list += sum_of(memory.counts, 0, threadIdx.x) + least(ties, cut.tie_count);
    for (uint32_t block = first; block < end; block++) {
        uint32_t level = level_of(scores, block);
        if (level > cut.level || (level == cut.level && ties++ < cut.tie_count)) *list++ = block;
    }
}

template <uint32_t TOKENS> void launch_scores(const op_batch *batch, const index_call &c, uint32_t block_count) {
    dim3 blocks(DIVIDE_UP(block_count, SCORE_THREADS), DIVIDE_UP(c.token_count, TOKENS));
    size_t query_bytes = sizeof(float) * TOKENS * c.layer.heads.head_count * c.layer.heads.head_width;
    launch(batch, "choose_blocks", score_blocks<TOKENS>, {blocks, SCORE_THREADS, query_bytes}, c);
}

} // namespace

void cuda_choose_blocks(const op_batch *batch, const choose_blocks_args *a) {
    const index_layer *l = a->layer;
    const block_choice *out = &a->out;
    float *q = a->q;
    index_call c = {*l, *out, batch->positions, q, a->k, scratch_at<float>(batch, 0), batch->token_count};
    uint32_t run_length = batch->is_prefill ? batch->token_count : 1,
             position = batch->is_prefill ? batch->first.position : 0;
    uint32_t last_block = (position + run_length - 1) / out->block_tokens;
    dim3 pools(MAX(last_block - position / out->block_tokens, 1u), batch->token_count / run_length);
    launch(batch, "choose_blocks", pool_keys, {pools, WARP, sizeof(head_memory)}, c, run_length);
    cuda_prepare_attention(batch, &l->heads, q, nullptr, nullptr);

    for (size_t first = 0; first < batch->token_count; first += SCORED_TOKENS) {
        c.token_count = least(batch->token_count - first, SCORED_TOKENS);
        c.positions = batch->positions + first;
        c.q = q + first * l->heads.head_count * l->heads.head_width;
        c.choice.lists = chosen_list(out, first);
        batch->is_prefill ? launch_scores<PROMPT_TOKENS>(batch, c, last_block + 1)
                          : launch_scores<1>(batch, c, l->heads.kv.capacity);
        launch(batch, "choose_blocks", list_blocks, {c.token_count, LIST_THREADS, sizeof(list_memory)}, c);
    }
}
