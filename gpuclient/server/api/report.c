/* What several APIs say of an answer: its counts, its speed and its tokens' probabilities. */
#include "server/api/generation.h"

#include <math.h>

json_t *model_id(const server_config *config) {
    return json_deep_copy(json_array_get(config->model_names, 0));
}

/* So that 0.8f is printed as 0.8. */
static double rounded(double value) {
    return round(value * 1e6) / 1e6;
}

json_t *describe_sampling(const reply_settings *settings) {
    const sampler_settings *s = &settings->sampling;
    return json_pack("{sI sf si sf sf si sf sf sf sb sI sI}", "seed", (json_int_t)s->seed, "temperature",
                     rounded(s->temperature), "top_k", s->top_k, "top_p", rounded(s->top_p), "min_p", rounded(s->min_p),
                     "repeat_last_n", s->repeat_last_n, "repeat_penalty", rounded(s->repeat_penalty),
                     "presence_penalty", rounded(s->presence_penalty), "frequency_penalty",
                     rounded(s->frequency_penalty), "ignore_eos", s->ignore_eos, "n_predict",
                     (json_int_t)settings->max_tokens, "max_tokens", (json_int_t)settings->max_tokens);
}

/* The answer's first token comes out of the prefill, so the speed of decoding counts only the tokens after it. */
json_t *describe_timings(const generation *g) {
    const job_timings *t = &g->timings;
    double prompt_ms = (double)t->prompt_ns / NS_PER_MS;
    double answer_ms = (double)t->answer_ns / NS_PER_MS;
    uint32_t step_count = MAX(t->answer_tokens, 1) - 1;
    // clang-format off
    return json_pack("{sI sI sf sf sf sI sf sf sf}",
        "cache_n", (json_int_t)t->reused_tokens,
        "prompt_n", (json_int_t)t->prompt_tokens,
        "prompt_ms", prompt_ms,
        "prompt_per_token_ms", t->prompt_tokens ? prompt_ms / t->prompt_tokens : 0,
        "prompt_per_second", t->prompt_ns ? 1e3 * t->prompt_tokens / prompt_ms : 0,
        "predicted_n", (json_int_t)t->answer_tokens,
        "predicted_ms", answer_ms,
        "predicted_per_token_ms", step_count ? answer_ms / step_count : 0,
        "predicted_per_second", t->answer_ns ? 1e3 * step_count / answer_ms : 0);
    // clang-format on
}

const char *openai_finish_reason(const generation *g) {
    if (g->finish == FINISH_LENGTH) return "length";
    return g->finish == FINISH_TOOL_CALLS ? "tool_calls" : "stop";
}

static json_t *openai_usage(const generation *g) {
    json_int_t prompt_count = (json_int_t)g->prompt_count;
    json_int_t answer_count = g->timings.answer_tokens;
    return json_pack("{sI sI sI s{sI}}", "prompt_tokens", prompt_count, "completion_tokens", answer_count,
                     "total_tokens", prompt_count + answer_count, "prompt_tokens_details", "cached_tokens",
                     (json_int_t)g->timings.reused_tokens);
}

json_t *openai_envelope(generation *g, const char *prefix, const char *object, json_t *only_choice) {
    json_t *envelope = json_pack("{ss+ ss sI so ss s[o]}", "id", prefix, g->id.text, "object", object, "created",
                                 (json_int_t)g->created, "model", model_id(g->exchange->config), "system_fingerprint",
                                 "expert " EXPERTD_VERSION, "choices", only_choice);
    if (g->streams) return envelope;
    set_member(g->exchange, envelope, "usage", openai_usage(g));
    set_member(g->exchange, envelope, "timings", describe_timings(g));
    return envelope;
}

void openai_end_stream(generation *g, json_t *last_chunk) {
    if (g->reports_usage) {
        send_event(g, NULL, json_incref(last_chunk));
        json_array_clear(json_object_get(last_chunk, "choices"));
        set_member(g->exchange, last_chunk, "usage", openai_usage(g));
    }
    set_member(g->exchange, last_chunk, "timings", describe_timings(g));
    send_event(g, NULL, last_chunk);
    send_done(g);
}

json_t *describe_bytes(const buffer *bytes) {
    json_t *numbers = json_array();
    for (size_t i = 0; i < bytes->size; i++) json_array_append_new(numbers, json_integer((uint8_t)bytes->data[i]));
    return numbers;
}

static json_t *describe_logprob(const generation *g, const token_logprob *rating) {
    buffer bytes = {0};
    decode_visibly(g->exchange->model->tokenizer, rating->token, &bytes);
    json_t *entry = json_pack("{sI so so sf}", "id", (json_int_t)rating->token, "token", text_json(&bytes), "bytes",
                              describe_bytes(&bytes), "logprob", (double)rating->logprob);
    buffer_free(&bytes);
    return entry;
}

json_t *describe_token(const generation *g, uint32_t token) {
    buffer bytes = {0};
    decode_visibly(g->exchange->model->tokenizer, token, &bytes);
    json_t *text = text_json(&bytes);
    buffer_free(&bytes);
    return text;
}

const token_logprob *logprobs_of(const generation *g, size_t index) {
    return (const token_logprob *)g->logprobs.data + index * (1 + g->top_count);
}

static json_t *describe_logprobs_entry(generation *g, size_t index) {
    const token_logprob *logprobs = logprobs_of(g, index);
    json_t *entry = describe_logprob(g, logprobs);
    json_t *top = json_array();
    for (uint32_t k = 1; k <= g->top_count; k++) append_item(g->exchange, top, describe_logprob(g, &logprobs[k]));
    set_member(g->exchange, entry, "top_logprobs", top);
    return entry;
}

json_t *take_logprobs(generation *g) {
    bool has_logprobs = g->settings.wants_logprobs && !g->logprobs.failed;
    json_t *entries = has_logprobs ? list_unreported_tokens(g, describe_logprobs_entry) : NULL;
    g->reported_tokens = g->tokens.count;
    return entries;
}

void decode_visibly(const tokenizer *t, uint32_t token, buffer *out) {
    size_t size = out->size;
    tokenizer_decode(t, token, out);
    slice spelling = tokenizer_spelling(t, token);
    if (out->size == size) buffer_append(out, spelling.data, spelling.size);
}
