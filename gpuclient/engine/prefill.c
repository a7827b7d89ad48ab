/* Prompts. A span of pieces goes through the model layer by layer, so that a layer's experts are brought once for all
 * of them. Each piece meets the same ops on the same values as it would alone, so a span's length changes no bit.
 * Nor does a pause: all that the pieces need afterwards lies in their carries and their sequence. */
#include "engine/internal.h"

uint32_t engine_span_tokens(const engine *e, uint32_t count) {
    uint32_t piece_tokens = e->plan.model.piece_tokens, tokens = MIN(count, e->plan.span_tokens);
    if (tokens <= piece_tokens) return tokens;
    return experts_gain_from_span(e->experts, DIVIDE_UP(tokens, piece_tokens)) ? tokens : piece_tokens;
}

/* The workspace, and after it what each piece carries from layer to layer. */
typedef struct {
    prompt_span *asked;
    uint32_t piece_count;
    uint8_t *workspace, *carries;
} span_memory;

static model_batch piece_of(engine *e, const span_memory *span, uint32_t index) {
    const prompt_span *asked = span->asked;
    uint32_t first = index * e->plan.model.piece_tokens;
    model_batch batch = {
        .token_count = MIN(asked->token_count - first, e->plan.model.piece_tokens),
        .tokens = asked->tokens + first,
        .places = e->piece_places,
        .prompt_workspace = span->workspace,
        .carry = span->piece_count > 1 ? span->carries + index * e->plan.sizes.carry_bytes : NULL,
        .wants_logits = asked->ends_prompt && index + 1 == span->piece_count,
        .worker = e->prompt_backend ? e->prompt_backend : e->backend,
        .experts = e->experts,
    };
    for (uint32_t i = 0; i < batch.token_count; i++)
        e->piece_places[i] = (token_place){asked->sequence, e->positions[asked->sequence] + first + i};
    return batch;
}

/* Whether a span of several pieces stops before its next part, for good or for a pause. */
static bool must_stop(const engine *e, prompt_span *asked, uint32_t first_part) {
    if (asked->is_cancelled && asked->is_cancelled(asked->argument)) return true;
    bool ends_turn = asked->next_part > first_part && asked->next_part % e->catalog->layer_count == 0;
    asked->is_paused = ends_turn && asked->is_waited_for && asked->is_waited_for(asked->argument);
    return asked->is_paused;
}

/* Leaves the position alone when it stops early, as it also does once the experts have failed. */
static bool run_layers(engine *e, const span_memory *span, error *err) {
    prompt_span *asked = span->asked;
    uint32_t first_part = asked->next_part, part_count = span->piece_count * e->catalog->layer_count;
    asked->is_paused = false;
    for (; asked->next_part < part_count; asked->next_part++) {
        if (span->piece_count > 1 && must_stop(e, asked, first_part)) return true;
        uint32_t layer = asked->next_part / span->piece_count, index = asked->next_part % span->piece_count;
        model_batch batch = piece_of(e, span, index);
        uint32_t tokens_after = asked->token_count - index * e->plan.model.piece_tokens - batch.token_count;
        if (e->experts && !experts_begin_piece(e->experts, tokens_after)) return true;
        if (layer == 0 && !model_feed(e->model, &batch, err)) return false;
        model_forward_layer(e->model, &batch, layer);
    }
    e->positions[asked->sequence] += asked->token_count;
    return true;
}

static bool queue_span(engine *e, prompt_span *asked, error *err) {
    uint32_t piece_tokens = e->plan.model.piece_tokens;
    span_memory span = {asked, DIVIDE_UP(asked->token_count, piece_tokens), e->prompt_workspace};
    uint64_t bytes = model_size_workspace(e->model, true, MIN(asked->token_count, piece_tokens));
    uint64_t carried_bytes = span.piece_count > 1 ? span.piece_count * e->plan.sizes.carry_bytes : 0;
    if (asked->is_paused) {
        span.workspace = experts_resume_span(e->experts, err);
    } else if (e->experts) {
        span.workspace = experts_begin_span(e->experts, asked->token_count, bytes + carried_bytes, err);
    }
    if (!span.workspace) return false;
    span.carries = span.workspace + bytes;
    return run_layers(e, &span, err);
}

static bool finish_spans(engine *e, error *err) {
    return e->experts ? experts_end_prompt(e->experts, err) : e->backend->finish(e->backend, QUEUE_MAIN, err);
}

bool engine_run_span(engine *e, prompt_span *span, error *err) {
    if (!check_room(e, span->sequence, span->tokens, span->token_count, err) || !queue_span(e, span, err)) return false;
    return span->is_paused ? experts_pause_span(e->experts, err) : finish_spans(e, err);
}

bool engine_prompt(engine *e, uint32_t sequence, const uint32_t *tokens, size_t count, error *err) {
    if (!count) return error_set(err, "the prompt is empty");
    if (!check_room(e, sequence, tokens, count, err)) return false;
    for (uint32_t end = e->positions[sequence] + (uint32_t)count, start; (start = e->positions[sequence]) < end;) {
        prompt_span span = {sequence, tokens, engine_span_tokens(e, end - start)};
        span.ends_prompt = start + span.token_count == end;
        if (!queue_span(e, &span, err)) return false;
        if (e->positions[sequence] == start) break;
        tokens += span.token_count;
    }
    return finish_spans(e, err);
}
