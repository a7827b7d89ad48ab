/* The ops of a draft head. */
#include "ref/internal.h"

void ref_keep_hidden(const op_batch *batch, const keep_hidden_args *a) {
    batch_runs runs = runs_of(batch);
    for (uint32_t t = 0; t < batch->token_count; t++) {
        if (!is_hidden_kept(&a->ring, &runs, t)) continue;
        float *row = kept_hidden(&a->ring, batch->positions[t].sequence, batch->positions[t].position);
        memcpy(row, a->hidden + (size_t)t * a->ring.width, sizeof(float) * a->ring.width);
    }
}

static void write_half(float *out, const float *in, const float *weight, uint32_t width, float epsilon) {
    if (!in) {
        memset(out, 0, sizeof(float) * width);
    } else if (weight) {
        ref_normalise(out, in, weight, width, epsilon);
    } else {
        memcpy(out, in, sizeof(float) * width);
    }
}

void ref_join_hidden(const op_batch *batch, const join_hidden_args *a) {
    batch_runs runs = runs_of(batch);
    size_t width = a->out.width / 2;
    float *out = a->out.values;
    for (uint32_t t = 0; t < batch->token_count; t++) {
        const float *hidden = joined_hidden(a, &runs, t);
        for (size_t at = 0; at < a->stream_count * width; at += width, out += 2 * width) {
            write_half(out, a->embeddings + t * width, a->embedding_norm, width, a->epsilon);
            write_half(out + width, hidden ? hidden + at : NULL, a->hidden_norm ? a->hidden_norm + at : NULL, width,
                       a->epsilon);
        }
    }
}

void ref_prepare_heads(const op_batch *batch, const prepare_heads_args *a) {
    attention_layer layer = *a->layer;
    if (!a->q) layer.head_count = 0;
    for (uint32_t t = 0; t < batch->token_count; t++) ref_prepare_attention(batch, &layer, t, a->q, a->k, a->v);
}

void ref_copy_rows(const op_batch *batch, const copy_rows_args *a) {
    size_t bytes = a->row_bytes;
    for (uint32_t t = 0; t < batch->token_count; t++)
        memcpy(a->to + a->to_rows[t] * bytes, a->from + a->from_rows[t] * bytes, bytes);
}

void ref_pick_draft(const op_batch *batch, const pick_draft_args *a) {
    uint32_t count = a->counts[0] + a->counts[1];
    for (uint32_t t = 0; t < batch->token_count; t++) {
        uint64_t best = 0;
        for (uint32_t row = 0; row < count; row++) best = MAX(best, ranking_key(draft_logit(a, t, row), row));
        double total = 0;
        for (uint32_t row = 0; row < count; row++) total += arith_exp(draft_logit(a, t, row) - ranked_value(best));
        a->out[t] = picked_draft_of(best, (float)total);
        a->rows[t] = a->out[t].row;
    }
}
