/* A pass's inputs, from the host to the device. */
#include "model/internal.h"

#include "ref/ref.h"

#include <stdlib.h>

/* Reads and decodes the tokens' rows of a table that stays in the file. */
static bool read_rows(const model *m, uint32_t table, const uint32_t *tokens, uint32_t count, float *out, error *err) {
    const gguf_tensor *tensor = m->facts.tables[table];
    gguf_table *hashed = m->tables[table].hashed;
    matrix copy = m->tables[table].rows;
    uint64_t row_bytes = block_format_bytes(copy.format, copy.columns), rows[MOST_READ_ROWS];
    uint32_t most = (uint32_t)MIN(DIVIDE_UP(MOST_READ_ROWS_BYTES, row_bytes), (uint64_t)MIN(count, MOST_READ_ROWS));
    uint32_t in_order[MOST_READ_ROWS];
    uint8_t *blocks = alloc_array(most, row_bytes, err);
    copy.data = blocks;
    bool ok = blocks != NULL;
    for (uint32_t first = 0; ok && first < count; first += most) {
        uint32_t size = MIN(count - first, most);
        for (uint32_t i = 0; i < size; i++) {
            rows[i] = tokens[first + i];
            in_order[i] = i;
        }
        if (size > 1) gguf_expect_rows(m->catalog->file, tensor, rows, size);
        ok = hashed ? gguf_table_read(hashed, rows, size, blocks, err)
                    : gguf_read_rows(m->catalog->file, tensor, rows, size, blocks, err);
        if (!ok) break;
        look_up_args decoding = {.out = out + (size_t)first * copy.columns,
                                 .table = &copy,
                                 .tokens = in_order,
                                 .scale = m->tables[table].scale};
        ref_look_up(&(op_batch){.token_count = size}, &decoding);
    }
    free(blocks);
    return ok;
}

/* Decodes the rows of tokens `first` to `first + count` into `staging`, and sends them. */
static bool send_rows(const pass *p, uint32_t table, uint32_t first, uint32_t count, float *staging, error *err) {
    const embedding_table *t = &p->m->tables[table];
    const uint32_t *tokens = p->input->tokens + first;
    size_t width = t->rows.columns;
    if (p->m->settings.embeddings != EMBEDDINGS_IN_FILE) {
        ref_look_up(&(op_batch){.token_count = count},
                    &(look_up_args){.out = staging, .table = &t->rows, .tokens = tokens, .scale = t->scale});
    } else if (!read_rows(p->m, table, tokens, count, staging, err)) {
        return false;
    }
    float *to = (table ? p->extra_rows : p->stream) + first * width;
    p->input->worker->copy(p->input->worker, QUEUE_MAIN, to, staging, sizeof(float) * count * width);
    return true;
}

uint64_t fed_token_bytes(const model *m) {
    return sizeof(float) * (m->tables[0].rows.columns + m->extra_width);
}

static bool send_ngram_rows(const pass *p, uint32_t first, uint32_t count, float *staging, error *err) {
    size_t width = p->m->extra_width;
    if (!read_ngram_rows(p->m, p->input->positions + first, count, staging, err)) return false;
    p->input->worker->copy(p->input->worker, QUEUE_MAIN, p->extra_rows + first * width, staging,
                           sizeof(float) * count * width);
    return true;
}

static bool send_all_rows(const pass *p, uint32_t table_count, uint32_t first, uint32_t count, error *err) {
    float *staging = (float *)p->m->staging;
    for (uint32_t table = 0; table < table_count; table++) {
        if (!send_rows(p, table, first, count, staging, err)) return false;
        staging += (size_t)count * p->m->tables[table].rows.columns;
    }
    return !p->m->facts.ngram_table || send_ngram_rows(p, first, count, staging, err);
}

static bool check_tensor(const model *m, const gguf_tensor *t, error *err) {
    return !t || gguf_check_shard(m->catalog->file, t->shard, &(gguf_file_facts){0}, err);
}

bool model_check_file(const model *m, error *err) {
    for (uint32_t i = 0; m->settings.embeddings == EMBEDDINGS_IN_FILE && i < m->facts.table_count; i++) {
        gguf_table *hashed = m->tables[i].hashed;
        bool is_sound = hashed ? gguf_table_check(hashed, err) : check_tensor(m, m->facts.tables[i], err);
        if (!is_sound) return false;
    }
    return check_tensor(m, m->facts.ngram_table, err);
}

bool model_feed(model *m, const model_input *input, error *err) {
    backend *b = input->worker;
    pass p = begin_pass(m, input);
    if (m->facts.ngram_table) expect_ngram_rows(m, input);
    /* The last ubatch's copies may still be reading the pinned buffers. A step is always waited for. */
    if (p.batch.is_prefill && !b->finish(b, QUEUE_MAIN, err)) return false;
    for (uint32_t i = 0; i < input->token_count; i++) {
        m->tokens[i] = input->tokens[i];
        m->positions[i] = (token_position){.sequence = input->positions[i].sequence - p.sequence,
                                           .position = input->positions[i].position};
    }
    b->copy(b, QUEUE_MAIN, p.positions, m->positions, input->token_count * sizeof *m->positions);
    uint32_t host_tables = m->settings.embeddings == EMBEDDINGS_IN_VRAM ? 0 : m->facts.table_count;
    if (!host_tables) b->copy(b, QUEUE_MAIN, p.tokens, m->tokens, input->token_count * sizeof *m->tokens);
    if (!host_tables && !m->facts.ngram_table) return true;

    uint32_t most = (uint32_t)MIN(input->token_count, m->staging_bytes / fed_token_bytes(m));
    for (uint32_t first = 0; first < input->token_count; first += most) {
        if (first && !b->finish(b, QUEUE_MAIN, err)) return false;
        if (!send_all_rows(&p, host_tables, first, MIN(input->token_count - first, most), err)) {
            b->finish(b, QUEUE_MAIN, &(error){0}); /* so that the next feed may reuse the buffers */
            return false;
        }
    }
    return true;
}
