/* The part of the vocabulary that a draft head scores, since the whole output matrix would cost a sixth of a step.
 *
 * Its first rows are the lowest ids, which a tokenizer gives to its commonest tokens. The others are spare rows, for
 * the tokens that the model has been given lately, so that any language and any jargon soon finds its place. A row has
 * the token's output weights on the device, and its embedding in pinned memory, for the next round to look up. */
#include "model/internal.h"

#include <string.h>

enum { COMMON_DIVISOR = 8, SPARE_DIVISOR = 32, LEAST_SPARE_ROWS = 2 * MOST_SEQUENCES };

static uint64_t row_bytes(const matrix *rows) {
    return block_format_bytes(rows->format, rows->columns);
}

/* ---- Loading. */

static void load_output_rows(loader *l, draft_vocabulary *v, const char *own_name) {
    const model *m = l->m;
    const gguf_tensor *t = m->head.tensor;
    const gguf *file = m->catalog->file;
    matrix common = m->head.output.weights;
    bool is_own = own_name && (l->file != file || find_tensor(l, own_name));
    if (is_own) {
        file = l->file;
        t = claim_tensor(l, own_name, l->width, m->facts.vocabulary);
        common = place_rows(l, file, t, 0, v->common_count, AREA_DRAFTER);
    }
    v->output_source = (row_source){.file = file, .tensor = t, .whole = is_own ? NULL : common.data};
    v->output_source.is_on_device = !is_own;
    v->outputs[0] = (linear){.weights = common, .scale = is_own ? NULL : m->head.output.scale};
    v->outputs[0].weights.rows = v->common_count;
    v->outputs[1] = v->outputs[0];
    v->outputs[1].weights = place_rows(l, file, t, v->common_count, v->spare_count, AREA_DRAFTER);
    if (is_own && t) v->staged_outputs = arena_take(&l->areas[AREA_DRAFT_ROWS], v->spare_count, row_bytes(&common));
}

static void take_tables(loader *l, draft_vocabulary *v) {
    arena *pinned = &l->areas[AREA_DRAFT_ROWS];
    v->spare_of = arena_take(pinned, l->m->facts.vocabulary, sizeof *v->spare_of);
    v->spares = arena_take(pinned, v->spare_count, sizeof *v->spares);
    v->changed_spares = arena_take(pinned, v->spare_count, sizeof *v->changed_spares);
    v->changed_tokens = arena_take(pinned, v->spare_count, sizeof *v->changed_tokens);
    for (uint32_t i = 0; l->bar && i < v->spare_count; i++) {
        v->spares[i].token = v->common_count + i;
        v->spare_of[v->common_count + i] = i;
    }
}

void load_draft_vocabulary(loader *l, const char *own_output) {
    model *m = l->m;
    draft_vocabulary *v = &m->drafter.vocabulary;
    *v = (draft_vocabulary){.common_count = m->facts.vocabulary / COMMON_DIVISOR,
                            .spare_count = MAX(m->facts.vocabulary / SPARE_DIVISOR, LEAST_SPARE_ROWS)};
    m->facts.draft_vocabulary = v->common_count + v->spare_count;
    v->embedding_source = (row_source){.file = m->catalog->file,
                                       .tensor = m->facts.tables[m->drafter.table],
                                       .whole = m->tables[m->drafter.table].rows.data,
                                       .is_on_device = m->settings.embeddings == EMBEDDINGS_IN_VRAM};
    v->embeddings =
        place_rows(l, m->catalog->file, v->embedding_source.tensor, 0, m->facts.draft_vocabulary, AREA_DRAFT_ROWS);
    load_output_rows(l, v, own_output);
    take_tables(l, v);
}

/* ---- Which tokens have the spare rows. */

/* The hand goes round the rows, and passes once over each whose token has come up again. */
static uint32_t take_spare(draft_vocabulary *v) {
    for (;;) {
        uint32_t at = v->hand;
        v->hand = (at + 1) % v->spare_count;
        if (!v->spares[at].is_recent) return at;
        v->spares[at].is_recent = false;
    }
}

uint32_t note_draft_token(draft_vocabulary *v, uint32_t token) {
    if (token < v->common_count) return token;
    uint32_t at = v->spare_of[token];
    if (v->spares[at].token == token) {
        v->spares[at].is_recent = true;
        return v->common_count + at;
    }
    at = take_spare(v);
    if (!v->spares[at].is_changed) v->changed_spares[v->changed_count++] = at;
    v->spares[at] = (spare_row){.token = token, .is_changed = true};
    v->spare_of[token] = at;
    return v->common_count + at;
}

uint32_t drafter_row_token(const model *m, uint32_t row) {
    const draft_vocabulary *v = &m->drafter.vocabulary;
    return row < v->common_count ? row : v->spares[row - v->common_count].token;
}

/* ---- Bringing their weights. */

/* A row that cannot be read stays as it was, which costs only a draft. `hashed` may be NULL. */
static void read_changed_rows(const model *m, const row_source *from, gguf_table *hashed, uint8_t *to, uint64_t bytes) {
    const draft_vocabulary *v = &m->drafter.vocabulary;
    uint32_t most = (uint32_t)MIN(MAX(MOST_READ_ROWS_BYTES / bytes, 1), (uint64_t)MOST_READ_ROWS);
    for (uint32_t first = 0; first < v->changed_count; first += most) {
        uint32_t count = MIN(v->changed_count - first, most);
        uint64_t rows[MOST_READ_ROWS];
        for (uint32_t i = 0; i < count; i++) rows[i] = v->changed_tokens[first + i];
        if (!from->whole) {
            if (count > 1) gguf_expect_rows(from->file, from->tensor, rows, count);
            bool is_read = hashed ? gguf_table_read(hashed, rows, count, m->staging, &(error){0})
                                  : gguf_read_rows(from->file, from->tensor, rows, count, m->staging, &(error){0});
            if (!is_read) return;
        }
        for (uint32_t i = 0; i < count; i++) {
            const uint8_t *row = from->whole ? from->whole + rows[i] * bytes : m->staging + i * bytes;
            memcpy(to + v->changed_spares[first + i] * bytes, row, bytes);
        }
    }
}

static void copy_changed_rows(const draft_vocabulary *v, op_batch batch, copy_rows_args rows) {
    batch.token_count = v->changed_count;
    rows.to_rows = v->changed_spares;
    batch.ops->copy_rows(&batch, &rows);
}

static void update_embeddings(const model *m, const op_batch *batch) {
    const draft_vocabulary *v = &m->drafter.vocabulary;
    const row_source *from = &v->embedding_source;
    uint64_t bytes = row_bytes(&v->embeddings);
    uint8_t *to = (uint8_t *)v->embeddings.data + v->common_count * bytes;
    if (from->is_on_device) {
        copy_rows_args rows = {.to = to, .from = from->whole, .from_rows = v->changed_tokens, .row_bytes = bytes};
        copy_changed_rows(v, *batch, rows);
    } else {
        read_changed_rows(m, from, m->tables[m->drafter.table].hashed, to, bytes);
    }
}

static void update_outputs(const model *m, const op_batch *batch) {
    const draft_vocabulary *v = &m->drafter.vocabulary;
    const matrix *spares = &v->outputs[1].weights;
    copy_rows_args rows = {.to = (uint8_t *)spares->data,
                           .from = v->output_source.whole,
                           .from_rows = v->changed_tokens,
                           .row_bytes = row_bytes(spares)};
    if (!v->output_source.is_on_device) {
        read_changed_rows(m, &v->output_source, NULL, v->staged_outputs, rows.row_bytes);
        rows.from = v->staged_outputs;
        rows.from_rows = v->changed_spares;
    }
    copy_changed_rows(v, *batch, rows);
}

void update_draft_vocabulary(model *m, const op_batch *batch) {
    draft_vocabulary *v = &m->drafter.vocabulary;
    if (!v->changed_count) return;
    for (uint32_t i = 0; i < v->changed_count; i++) {
        spare_row *spare = &v->spares[v->changed_spares[i]];
        v->changed_tokens[i] = spare->token;
        spare->is_changed = false;
    }
    update_embeddings(m, batch);
    update_outputs(m, batch);
    v->changed_count = 0;
}
