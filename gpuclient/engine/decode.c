/* Sequences, decode steps and their results. */
#include "engine/internal.h"

uint32_t engine_position(const engine *e, uint32_t sequence) {
    return e->positions[sequence];
}

void engine_seek(engine *e, uint32_t sequence, uint32_t position) {
    e->positions[sequence] = position;
}

bool engine_copy_snapshot(engine *e, uint32_t sequence, uint8_t *host, direction way, error *err) {
    model_copy_snapshot(e->model, sequence, host, way);
    return e->backend->finish(e->backend, QUEUE_MAIN, err);
}

bool engine_find_part(const engine *e, uint32_t sequence, uint32_t index, sequence_part *out) {
    return model_find_part(e->model, sequence, index, out);
}

bool engine_copy(engine *e, void *to, const void *from, uint64_t bytes, error *err) {
    e->backend->copy(e->backend, QUEUE_MAIN, to, from, bytes);
    return e->backend->finish(e->backend, QUEUE_MAIN, err);
}

bool check_room(const engine *e, uint32_t sequence, const uint32_t *tokens, size_t count, error *err) {
    uint32_t context = e->plan.model.context, vocabulary = e->plan.facts.vocabulary;
    if (count > context - e->positions[sequence]) {
        return error_set(err, "%zu tokens exceed the context of %u; -c sets it", e->positions[sequence] + count,
                         context);
    }
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] >= vocabulary)
            return error_set(err, "token %u is past the vocabulary of %u", tokens[i], vocabulary);
    }
    return true;
}

model_input decode_input(engine *e, uint32_t token_count) {
    return (model_input){.token_count = token_count, .worker = e->backend, .experts = e->experts};
}

static bool finish_step(engine *e, const model_input *input, error *err) {
    if (!e->experts) return e->backend->finish(e->backend, QUEUE_MAIN, err);
    for (bool must_resume;; model_forward(e->model, input)) {
        if (!experts_end_step(e->experts, input->token_count, &must_resume, err)) return false;
        if (!must_resume) return true;
    }
}

bool engine_step(engine *e, const uint32_t *sequences, const uint32_t *tokens, uint32_t count, error *err) {
    token_position positions[MOST_STEP_TOKENS];
    for (uint32_t i = 0; i < count; i++) {
        if (!check_room(e, sequences[i], &tokens[i], 1, err)) return false;
        positions[i] = (token_position){sequences[i], e->positions[sequences[i]]};
    }
    model_input input = decode_input(e, count);
    input.tokens = tokens;
    input.positions = positions;
    if (!model_feed(e->model, &input, err)) return false;
    step_kind kind = e->experts ? experts_begin_step(e->experts, count) : STEP_PLAIN;
    e->uses_graphs ? e->backend->launch(e->backend, e->graphs[kind][count - 1]) : model_forward(e->model, &input);
    for (uint32_t i = 0; i < count; i++) e->positions[sequences[i]]++;
    return finish_step(e, &input, err);
}

adjustment_list *engine_adjustments(engine *e, uint32_t row) {
    return &model_results(e->model)->adjustments[row];
}

const candidate *engine_candidates(const engine *e, uint32_t row) {
    return model_results(e->model)->candidates + (size_t)row * CANDIDATE_COUNT;
}

const float *engine_logits(engine *e, uint32_t row, error *err) {
    const model_outputs *results = model_results(e->model);
    size_t vocabulary = e->plan.facts.vocabulary;
    const float *logits = results->logits + row * vocabulary;
    if (!e->backend->is_gpu) return logits;
    e->backend->copy(e->backend, QUEUE_MAIN, results->row, logits, vocabulary * sizeof(float));
    return e->backend->finish(e->backend, QUEUE_MAIN, err) ? results->row : NULL;
}
