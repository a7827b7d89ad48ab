/* What the ops of a draft head take. A head guesses a token from the one before it, and from the model's hidden state
 * at the position before that. */
#pragma once

#include "ops/runs.h"

/* The hidden states of each sequence's latest tokens: [sequences][row_count][width], a ring by position. It has a row
 * for each token after which the sequence may go on. */
typedef struct {
    float *rows;
    uint32_t row_count, width;
} hidden_ring;

/* Stores each token's state. Of a run that is longer than the ring, only the last are stored. */
typedef struct {
    hidden_ring ring;
    const float *hidden;
} keep_hidden_args;

/* `out` has a row for each stream of each token: the token's embedding, and then that stream of a hidden state. Each
 * half is under its norm, or as it is for NULL.
 *
 * With a ring, the state is that of the position before: the row of `hidden` before the token's, or the ring's for a
 * run's first token, or zeros at position 0. Without one it is the token's own row of `hidden`. */
typedef struct {
    activation out;
    const float *embeddings, *hidden;
    hidden_ring ring;
    const float *embedding_norm, *hidden_norm; /* the second has a part for each stream */
    uint32_t stream_count;
    float epsilon;
} join_hidden_args;

/* Row to_rows[t] of `to` becomes row from_rows[t] of `from`, for any number of tokens. Any of the four may be
 * pinned, and no row is written twice. */
typedef struct {
    uint8_t *to;
    const uint8_t *from;
    const uint32_t *to_rows, *from_rows;
    uint32_t row_bytes;
} copy_rows_args;

typedef struct {
    uint32_t row;
    float confidence;
} picked_draft;

/* A token's logits are those of part 0 and then those of part 1. Its best by ranking_key goes to `rows`, and with its
 * share of their softmax to `out`, which may be pinned. Any logit that is not finite makes the confidence 0. */
typedef struct {
    picked_draft *out;
    uint32_t *rows;
    const float *logits[2];
    uint32_t counts[2];
} pick_draft_args;

ARITH float *kept_hidden(const hidden_ring *ring, size_t sequence, uint32_t position) {
    return ring->rows + (sequence * ring->row_count + position % ring->row_count) * ring->width;
}

ARITH bool is_hidden_kept(const hidden_ring *ring, const batch_runs *runs, uint32_t token) {
    return run_end(runs, token) - token <= ring->row_count;
}

/* All the streams that the token is joined with, or NULL for zeros. */
ARITH const float *joined_hidden(const join_hidden_args *a, const batch_runs *runs, uint32_t token) {
    size_t width = (size_t)a->stream_count * (a->out.width / 2);
    if (!a->ring.rows) return a->hidden + token * width;
    if (run_start(runs, token) != token) return a->hidden + (token - 1) * width;
    token_position where = runs->positions[token];
    return where.position ? kept_hidden(&a->ring, where.sequence, where.position - 1) : NULL;
}

ARITH float draft_logit(const pick_draft_args *a, size_t token, uint32_t row) {
    bool is_first = row < a->counts[0];
    const float *part = is_first ? a->logits[0] + token * a->counts[0] : a->logits[1] + token * a->counts[1];
    return checked_logit(part[is_first ? row : row - a->counts[0]]);
}

/* `total` is the sum over the logits of exp(logit - the best). */
ARITH picked_draft picked_draft_of(uint64_t best_key, float total) {
    picked_draft picked = {.row = ranked_index(best_key),
                           .confidence = ranked_value(best_key) <= FLT_MAX ? 1.0f / total : 0.0f};
    return picked;
}
