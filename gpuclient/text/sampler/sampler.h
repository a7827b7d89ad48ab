/* Picks the next token of one sequence: bias, penalties, top-k, top-p, min-p, temperature, then a seeded draw.
 * One thread at a time. Only sampler_create allocates.
 *
 * For each token, once sampler_check_logits has passed the select op's candidates:
 *     if (sampler_adjust(s, list))  the select op runs with `list`, then  token = sampler_pick(s, candidates)
 *     else                          the row is read back, then            token = sampler_pick_row(s, logits)
 *     sampler_accept(s, token)
 * sampler_pick_row is always allowed, and gives the same token for the same seed. */
#pragma once

#include "ops/ops.h"
#include "text/tokenizer/tokenizer.h"

typedef struct {
    uint32_t token;
    float bias; /* -INFINITY bans */
} logit_bias;

typedef struct {
    float repeat_penalty, presence_penalty, frequency_penalty;
    int32_t repeat_last_n; /* 0: no penalties; -1: the whole context */
    int32_t top_k;         /* 0 or less: off */
    float top_p, min_p;
    float temperature; /* 0: greedy */
    int64_t seed;      /* -1: random */
    bool ignore_eos;   /* bans every token that ends a generation */
    const logit_bias *biases;
    size_t bias_count;
} sampler_settings;

/* The built-in defaults, overridden by the file's general.sampling.* keys unless `g` is NULL. */
bool sampler_defaults(sampler_settings *out, const gguf *g, error *err);
/* Names the first setting that is out of range. sampler_create checks too. */
bool sampler_check(const sampler_settings *settings, error *err);

#define SAMPLER_ORDER "penalties;top_k;top_p;min_p;temperature"
/* Whether a list as in llama-server's --samplers is SAMPLER_ORDER, apart from samplers that are always off. */
bool sampler_has_order(const char *names);

typedef struct sampler sampler;

/* `vocabulary` is the length of a row of logits, and `context` bounds the penalty window. `facts` gives the suppressed
 * and ending tokens, and is NULL for a model with no tokenizer. Nothing is borrowed past the call. */
sampler *sampler_create(const sampler_settings *settings, const vocabulary_facts *facts, uint32_t vocabulary,
                        uint32_t context, error *err);
void sampler_destroy(sampler *s);
/* A bound on what one sampler allocates. */
uint64_t sampler_heap_bytes(uint32_t vocabulary, uint32_t context);

/* Adds a token of the prompt or of the answer to the penalty window. */
void sampler_accept(sampler *s, uint32_t token);

/* Fills `list` for the select op. False, with the list empty, when this token needs the whole row. */
bool sampler_adjust(const sampler *s, adjustment_list *list);
/* Fails when the row that `candidates` were selected from holds a NaN or an infinity. No token may be picked from it,
 * and the sequence's KV and state may hold more of them. */
bool sampler_check_logits(const candidate candidates[CANDIDATE_COUNT], error *err);
/* Both return an id below `vocabulary`, even from logits that are all NaN. */
uint32_t sampler_pick(sampler *s, const candidate candidates[CANDIDATE_COUNT]);
uint32_t sampler_pick_row(sampler *s, const float *logits);

/* As if the vocabulary held only the tokens whose `allowed` is set. NO_TOKEN when none is. */
uint32_t sampler_pick_row_among(sampler *s, const float *logits, const bool *allowed);
/* The token that sampler_pick_row_among would give, from the candidates and a flag for each. NO_TOKEN, with no random
 * number drawn, when the choice depends on tokens that are not among the candidates. */
uint32_t sampler_pick_among(sampler *s, const candidate candidates[CANDIDATE_COUNT],
                            const bool allowed[CANDIDATE_COUNT]);
