/* Decoding a large model's weights one by one would take minutes. So a product with a constant sifts them at the speed
 * of memory: a value that is not finite, or is huge, makes its row's sum so. Only such rows are decoded. */
#include "cli/commands/check/model_checks.h"

#include "ref/ref.h"

#include <stdlib.h>

enum { ROW = TILE_ELEMENTS, CHUNK_ROWS = 16384, MOST_NAMED = 8 };
#define SIFTING_INPUT 1e6f

typedef struct {
    _Alignas(256) uint8_t blocks[sizeof(float) * ROW * CHUNK_ROWS + 16];
    _Alignas(256) float sums[CHUNK_ROWS];
    _Alignas(256) float constant[ROW], inputs[ROW];
    _Alignas(256) uint8_t packed[2 * ROW];
} sieve;

/* Each of these returns the place of the first such value, or `count`. */
static uint64_t find_in_row(uint32_t format, const uint8_t *blocks, uint32_t count) {
    float values[ROW];
    ref_decode(format, values, blocks, count);
    uint32_t at = 0;
    while (at < count && isfinite(values[at])) at++;
    return at;
}

static uint64_t find_in_chunk(sieve *s, backend *cpu, uint32_t format, uint64_t count) {
    op_batch one = {.ops = cpu->ops, .context = cpu->context, .token_count = 1};
    activation in = {.values = s->inputs, .packed = s->packed, .width = ROW};
    product p = {.weights = {s->blocks, format, ROW, (uint32_t)(count / ROW)}, .out = s->sums};
    cpu->ops->norm(&one, &(norm_args){.out = in, .in = s->constant});
    if (p.weights.rows) cpu->ops->multiply(&one, &(multiply_args){.products = &p, .count = 1, .in = in});
    for (uint64_t first = 0; first < count; first += ROW) {
        uint32_t length = (uint32_t)MIN(count - first, ROW);
        if (length == ROW && isfinite(s->sums[first / ROW])) continue;
        uint64_t at = find_in_row(format, s->blocks + block_format_bytes(format, first), length);
        if (at < length) return first + at;
    }
    return count;
}

typedef struct {
    const gguf *file;
    backend *cpu;
    sieve *sieve;
    progress bar;
    buffer named;
    size_t bad_count;
} search;

static void name_tensor(search *s, const gguf_tensor *t, uint64_t at) {
    if (++s->bad_count > MOST_NAMED) return;
    uint64_t row = at / t->shape[0];
    buffer_printf(&s->named, "%s%.*s (", s->named.size ? ", " : "", SLICE_ARGS(t->name));
    if (t->shape[2] > 1) buffer_printf(&s->named, "expert %" PRIu64 ", ", row / t->shape[1]);
    buffer_printf(&s->named, "row %" PRIu64 ")", row % t->shape[1]);
}

static bool search_tensor(search *s, const gguf_tensor *t, error *err) {
    uint64_t total = t->shape[0] * t->shape[1] * t->shape[2] * t->shape[3], first = 0;
    while (first < total) {
        uint64_t count = MIN(total - first, (uint64_t)ROW * CHUNK_ROWS), bytes = block_format_bytes(t->format, count);
        uint64_t offset = t->offset + block_format_bytes(t->format, first);
        if (!gguf_read(s->file, t->shard, offset, bytes, s->sieve->blocks, err)) return false;
        uint64_t at = find_in_chunk(s->sieve, s->cpu, t->format, count);
        if (at < count) {
            name_tensor(s, t, first + at);
            break;
        }
        first += count;
        progress_add(&s->bar, bytes);
    }
    if (first < total) progress_add(&s->bar, block_format_bytes(t->format, total - first));
    return true;
}

bool check_tensors(const gguf *file, backend *cpu, error *detail) {
    size_t count;
    const gguf_tensor *tensors = gguf_tensors(file, &count);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) bytes += tensors[i].bytes;
    search s = {.file = file, .cpu = cpu, .sieve = cpu->allocate(cpu, sizeof(sieve), detail)};
    if (!s.sieve) return false;
    for (size_t i = 0; i < ROW; i++) s.sieve->constant[i] = SIFTING_INPUT;

    s.bar = progress_begin("reading every tensor", bytes);
    bool is_read = true;
    size_t unknown_count = 0;
    for (const gguf_tensor *t = tensors; is_read && t < tensors + count; t++) {
        if (ref_supports(t->format)) {
            is_read = search_tensor(&s, t, detail);
        } else {
            unknown_count++;
            progress_add(&s.bar, t->bytes);
        }
    }
    if (is_read && s.bad_count) {
        error_set(detail,
                  "a NaN or an infinity is in %zu of %zu tensors: %s%s; download the file again, or another one",
                  s.bad_count, count, s.named.failed ? "" : s.named.data, s.bad_count > MOST_NAMED ? ", ..." : "");
    } else if (is_read && unknown_count) {
        error_set(detail, "%zu tensors; %zu more are in formats that cannot be read", count - unknown_count,
                  unknown_count);
    } else if (is_read) {
        error_set(detail, "%zu tensors", count);
    }
    buffer_free(&s.named);
    cpu->release(cpu, s.sieve);
    return is_read && !s.bad_count;
}
