/* Latent attention, and the products by head that lead into it and out of it. */
#include "ref/internal.h"

void ref_multiply_heads(const op_batch *batch, const multiply_heads_args *a) {
    const matrix *m = &a->weights;
    size_t row_bytes = block_format_bytes(m->format, m->columns), head_rows = m->rows / a->head_count;
    for (size_t t = 0; t < batch->token_count; t++) {
        for (size_t row = 0; row < m->rows; row++) {
            const float *x = a->in + (t * a->head_count + row / head_rows) * a->in_stride;
            a->out.values[t * m->rows + row] = ref_dot(m->format, m->data + row * row_bytes, x, m->columns);
        }
    }
}

static uint8_t *cached_row(const attention_layer *l, size_t sequence, uint32_t position) {
    size_t row_bytes = block_format_bytes(l->kv.key_format, latent_row_width(l));
    return l->kv.keys + (sequence * l->kv.capacity + position) * row_bytes;
}

void ref_prepare_latent(const op_batch *batch, const latent_attention_args *a, uint32_t token) {
    const attention_layer *l = a->layer;
    token_position where = batch->positions[token];
    for (size_t h = 0; h < l->head_count; h++) {
        ref_rotate(l, a->rope_parts + ((size_t)token * l->head_count + h) * a->rope_stride, where.position);
    }
    float row[MOST_LATENT_ROW];
    size_t width = latent_row_width(l);
    memcpy(row, a->rows + token * width, width * sizeof(float));
    ref_normalise(row, row, l->k_norm, l->head_width, l->epsilon);
    ref_rotate(l, row + l->head_width, where.position);
    ref_encode(l->kv.key_format, cached_row(l, where.sequence, where.position), row, width);
}

static void attend_to_rows(const attention_layer *l, float *head, const float *rope_part, token_position where) {
    uint32_t width = l->head_width, row_width = latent_row_width(l);
    double peak = -INFINITY, total = 0, sums[MOST_HEAD_WIDTH] = {0};
    for (uint32_t position = 0; position <= where.position; position++) {
        float row[MOST_LATENT_ROW];
        ref_decode(l->kv.key_format, row, cached_row(l, where.sequence, position), row_width);
        double score = 0;
        for (uint32_t i = 0; i < row_width; i++) score += (double)(i < width ? head[i] : rope_part[i - width]) * row[i];
        score *= l->scale;
        double higher = fmax(peak, score), kept = exp(peak - higher), weight = exp(score - higher);
        for (uint32_t i = 0; i < width; i++) sums[i] = sums[i] * kept + weight * row[i];
        total = total * kept + weight;
        peak = higher;
    }
    for (uint32_t i = 0; i < width; i++) head[i] = (float)(sums[i] / total);
}

void ref_latent_attention(const op_batch *batch, const latent_attention_args *a) {
    const attention_layer *l = a->layer;
    for (uint32_t t = 0; t < batch->token_count; t++) ref_prepare_latent(batch, a, t);
    for (size_t query = 0; query < (size_t)batch->token_count * l->head_count; query++) {
        attend_to_rows(l, a->heads.values + query * l->head_width, a->rope_parts + query * a->rope_stride,
                       batch->positions[query / l->head_count]);
    }
}
