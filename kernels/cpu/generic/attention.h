/* One token's attention, with a running softmax over blocks of keys. A block is widened to floats once, for all the
 * heads that share it. */
#pragma once

#include "cpu/generic/elementwise.h"

enum { BLOCK_KEYS = 16 };

static void widen_head(float *restrict out, const uint8_t *restrict in, uint32_t format, size_t width) {
    if (format == FORMAT_F16) {
        for (size_t i = 0; i < width; i += VECTOR_LANES) floats_store(out + i, F16_load(in + 2 * i));
        return;
    }
    for (const float *end = out + width; out < end; out += 32, in += format == FORMAT_Q8_0 ? 34 : 18) {
        float scale = _cvtsh_ss(load_u16(in));
        if (format == FORMAT_Q8_0) {
            for (size_t i = 0; i < 32; i++) out[i] = scale * (float)(int8_t)in[2 + i];
        } else {
            for (size_t i = 0; i < 16; i++) out[i] = scale * (float)((in[2 + i] & 15) - 8);
            for (size_t i = 0; i < 16; i++) out[16 + i] = scale * (float)((in[2 + i] >> 4) - 8);
        }
    }
}

/* The cache rows of a block's keys, and of the next block's. */
typedef struct {
    uint32_t sequence, kv_head, count;
    uint32_t rows[2 * BLOCK_KEYS];
} key_block;

static void find_rows(uint32_t *rows, const attention_layer *l, uint32_t token, uint32_t first, uint32_t last) {
    for (uint32_t i = 0; i < BLOCK_KEYS; i++) {
        rows[i] = key_position(&l->choice, token, MIN(first + i, last)) % l->kv.capacity;
    }
}

static void widen_block(float *out, const attention_layer *l, const uint8_t *cache, uint32_t format,
                        const key_block *keys) {
    size_t head_bytes = block_format_bytes(format, l->head_width), row_bytes = head_bytes * l->kv_head_count;
    cache += (size_t)keys->sequence * l->kv.capacity * row_bytes + keys->kv_head * head_bytes;
    for (size_t i = 0; i < keys->count; i++) {
        for (size_t at = 0; at < head_bytes; at += LINE_BYTES) {
            __builtin_prefetch(cache + keys->rows[BLOCK_KEYS + i] * row_bytes + at, 0, 2);
        }
        widen_head(out + i * l->head_width, cache + keys->rows[i] * row_bytes, format, l->head_width);
    }
}

/* out = out * kept + weights . values */
static void add_values(float *out, float kept, const float *weights, const float *values, size_t count, size_t width) {
    for (size_t i = 0; i < width; i += STRIP) {
        floats sums[STRIP_VECTORS];
        UNROLLED for (size_t v = 0; v < STRIP_VECTORS; v++) sums[v] = floats_load(out + i + v * VECTOR_LANES) * kept;
        for (size_t key = 0; key < count; key++) {
            UNROLLED for (size_t v = 0; v < STRIP_VECTORS; v++) {
                floats value = floats_load(values + key * width + i + v * VECTOR_LANES);
                sums[v] = floats_fma(floats_splat(weights[key]), value, sums[v]);
            }
        }
        UNROLLED for (size_t v = 0; v < STRIP_VECTORS; v++) floats_store(out + i + v * VECTOR_LANES, sums[v]);
    }
}

typedef struct {
    float peak, total;
    float kept; /* what the last block's new peak leaves of the earlier sums */
    float weights[BLOCK_KEYS];
} running_softmax;

static void weigh_keys(running_softmax *r, const attention_layer *l, const float *query, const float *keys,
                       size_t count) {
    float peak = r->peak;
    for (size_t i = 0; i < count; i++) {
        r->weights[i] = dot_floats(query, keys + i * l->head_width, l->head_width) * l->scale;
        peak = MAX(peak, r->weights[i]);
    }
    for (size_t i = 0; i < BLOCK_KEYS; i++) r->weights[i] = arith_exp(r->weights[i] - peak);
    r->kept = arith_exp(r->peak - peak);
    r->peak = peak;
    r->total *= r->kept;
    for (size_t i = 0; i < count; i++) r->total += r->weights[i];
}

static void attend(const attention_layer *l, float *out, const float *q, uint32_t head_count, uint32_t kv_head,
                   uint32_t token, token_position where) {
    size_t width = l->head_width, q_stride = l->is_gated ? 2 * width : width;
    _Alignas(64) float block[BLOCK_KEYS * MOST_HEAD_WIDTH];
    running_softmax heads[MOST_HEADS_TOGETHER];
    for (size_t h = 0; h < head_count; h++) heads[h] = (running_softmax){.peak = -INFINITY};
    memset(out, 0, head_count * width * sizeof(float));

    uint32_t first = first_visible_key(where.position, l->window), last = last_key(&l->choice, where.position);
    key_block keys = {.sequence = where.sequence, .kv_head = kv_head};
    find_rows(keys.rows + BLOCK_KEYS, l, token, first, last);
    for (; first <= last; first += BLOCK_KEYS) {
        uint32_t count = MIN(last + 1 - first, BLOCK_KEYS);
        keys.count = count;
        memcpy(keys.rows, keys.rows + BLOCK_KEYS, sizeof keys.rows / 2);
        find_rows(keys.rows + BLOCK_KEYS, l, token, first + BLOCK_KEYS, last);
        widen_block(block, l, l->kv.keys, l->kv.key_format, &keys);
        for (size_t h = 0; h < head_count; h++) weigh_keys(&heads[h], l, q + h * q_stride, block, count);
        widen_block(block, l, l->kv.values, l->kv.value_format, &keys);
        for (size_t h = 0; h < head_count; h++) {
            add_values(out + h * width, heads[h].kept, heads[h].weights, block, count, width);
        }
    }
    for (size_t h = 0; h < head_count; h++, out += width, q += q_stride) {
        for (size_t i = 0; i < width; i++) out[i] /= heads[h].total;
        for (size_t i = 0; l->is_gated && i < width; i++) out[i] *= arith_sigmoid(q[width + i]);
    }
}

static float score_block(const attention_layer *heads, const float *queries, const uint8_t *halves) {
    size_t width = heads->head_width;
    _Alignas(64) float key[MOST_INDEX_WIDTH];
    widen_head(key, halves, FORMAT_F16, width);
    float score = 0;
    for (size_t h = 0; h < heads->head_count; h++) score += head_score(dot_floats(queries + h * width, key, width));
    return score;
}
