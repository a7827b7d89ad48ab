#include "cli/flags/answering.h"

#include "cli/flags/prompt.h"
#include "cli/flags/sampling.h"

#include <stdlib.h>

static bool open_template(answering *a, const session *s, error *err) {
    const setting *options = s->call->options;
    const gguf *file = engine_file(s->engine);
    slice own = {0};
    gguf_string(gguf_find_key(file, "tokenizer.chat_template"), &own);
    if (options[OPT_RAW].integer) return true;
    if (!own.size && !options[OPT_TEMPLATE].source && !options[OPT_TEMPLATE_FILE].source) return true;
    return (a->chat = prompt_create_chat(options, file, a->tokenizer, err)) != NULL;
}

/* A reply is made from them once, so that a flag at fault fails the start and not every request. */
static bool read_defaults(answering *a, const session *s, error *err) {
    const setting *options = s->call->options;
    sampler_settings sampling;
    if (!sampling_settings(&sampling, s, err)) return false;
    a->defaults = reply_defaults(&sampling);
    a->defaults.is_raw = options[OPT_RAW].integer;
    a->defaults.max_tokens = option_or(&options[OPT_PREDICT], -1);
    a->defaults.leaves_thinking_in_content = options[OPT_REASONING_FORMAT].integer == THOUGHTS_IN_CONTENT;
    a->defaults.reasoning_budget = option_or(&options[OPT_REASONING_BUDGET], -1);
    a->defaults.budget_message = options[OPT_BUDGET_MESSAGE].text;
    reply *trial = reply_create(a->format, &a->defaults, &(chat_prompt){0}, 1, err);
    reply_destroy(trial);
    return trial != NULL;
}

bool answering_open(answering *a, const session *s, error *err) {
    if (!(a->tokenizer = tokenizer_create(engine_file(s->engine), err)))
        return error_prefix(err, "%s", s->config.model_path);
    if (!open_template(a, s, err) || !(a->variables = prompt_variables(s->call->options, err))) return false;
    a->format = reply_format_create(a->tokenizer, a->chat, s->plan->facts.vocabulary, err);
    if (!a->format) return false;
    if (s->plan->settings.serves && !reply_format_tool_fault(a->format))
        log_line("chat format: %s", reply_format_name(a->format));
    return read_defaults(a, s, err);
}

void answering_close(answering *a) {
    free((void *)a->defaults.sampling.biases);
    json_decref(a->variables);
    reply_format_destroy(a->format);
    chat_destroy(a->chat);
    tokenizer_destroy(a->tokenizer);
}

reply *answering_begin(const answering *a, const session *s, const chat_prompt *prompt, error *err) {
    size_t count = prompt->tokens.count;
    bool ok = (count || error_set(err, "the prompt has no tokens")) &&
              session_check_room(s, "the prompt and one token of answer", count + 1, err);
    return ok ? reply_create(a->format, &a->defaults, prompt, s->plan->model.context, err) : NULL;
}

const char *answering_explain_cut(const answering *a, uint32_t token_count) {
    return token_count == a->defaults.max_tokens ? "it reached -n" : "the context is full; raise -c";
}
