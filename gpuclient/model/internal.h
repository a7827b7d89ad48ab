/* Private to this module. */
#pragma once

#include "model/architecture.h"
#include "model/areas.h"

typedef struct {
    matrix rows; /* where settings.embeddings puts them */
    float scale;
    gguf_table *hashed; /* or NULL */
} embedding_table;

typedef struct {
    linear weights;
    routing rule;
} router_block;

enum { LONGEST_NGRAM = 8, MOST_NGRAM_HEADS = 64 };

/* The heads of bigrams come first, then those of trigrams, and so on. Each hashes into a range of rows of its own. */
typedef struct {
    uint32_t longest, head_count;
    uint32_t boundary_token; /* stands for every token before the start, or before the last such token */
    uint64_t multipliers[LONGEST_NGRAM], first_rows[MOST_NGRAM_HEADS], row_counts[MOST_NGRAM_HEADS];
    uint32_t *tokens; /* [sequences][context], pinned */
} ngram_hashing;

struct model {
    const catalog *catalog;
    const architecture *architecture;
    model_settings settings;
    model_facts facts;
    model_sizes sizes;

    void *weights; /* the architecture's own */
    model_head head;
    router_block routers[MOST_LAYERS]; /* of the layers with experts */
    embedding_table tables[MOST_TABLES];
    ngram_hashing ngrams;
    uint32_t extra_width, stream_count;
    float epsilon;
    uint32_t storing_layer_count; /* later layers leave nothing for another token to read */
    uint64_t window_key_bytes, window_value_bytes;
    uint64_t scratch_bytes[PHASE_COUNT];
    sequence_part parts[4 * MOST_LAYERS + 2];
    uint32_t part_count;

    backend *backend;
    region areas[AREA_COUNT];
    void *decode_workspace;
    model_outputs outputs;
    uint32_t *tokens; /* pinned, as are the next two */
    token_position *positions;
    uint8_t *staging; /* for weights at the load, and embedding rows afterwards */
    uint64_t staging_bytes;
};

struct loader {
    model *m;
    const gguf *file;
    uint32_t layer; /* or NO_LAYER */
    arena areas[AREA_COUNT];
    bool *is_used; /* for each tensor */
    progress *bar; /* NULL while only measuring */
    bool has_failed;
    error *err;
};

/* weights.c */
void check_all_tensors_used(loader *l);

/* sequences.c. Each take_ function takes memory for every sequence. */

/* How many tokens after a run's first may be dropped again, for which rings and recurrent layers keep room. */
uint32_t spare_tokens(const loader *l);
/* The rows of a KV cache whose tokens see `window` positions, or all for 0. */
uint32_t kv_capacity(const loader *l, uint32_t window);
/* kv_capacity rows: one for each token, or a ring, which then belongs to the snapshot. */
void *take_kv_part(loader *l, uint32_t window, uint64_t row_bytes);
/* State that each token overwrites, and so belongs to the snapshot. */
void *take_recurrent_part(loader *l, uint64_t bytes);
/* A row for every `block_tokens` tokens, which must divide `row_bytes`. */
void *take_block_part(loader *l, uint32_t block_tokens, uint64_t row_bytes);
/* An id for each token, in host memory. */
uint32_t *take_token_part(loader *l);

/* ngram_table.c. expect_ngram_rows records the batch's tokens, and starts the disk's reads of their rows. */
void expect_ngram_rows(model *m, const model_input *input);
bool read_ngram_rows(const model *m, const token_position *positions, uint32_t count, float *out, error *err);

/* feed.c. The bytes of the rows that one token sends to the device. */
uint64_t fed_token_bytes(const model *m);

/* forward.c. The addresses of a pass's inputs depend only on the model_input, so feeding and running agree on them. */
pass begin_pass(const model *m, const model_input *input);
uint64_t measure_carry(const model *m);
