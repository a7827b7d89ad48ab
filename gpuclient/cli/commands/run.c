#include "cli/flags/answering.h"
#include "cli/flags/prompt.h"
#include "cli/terminal/output.h"
#include "cli/terminal/piped.h"
#include "cli/terminal/transcript.h"

typedef struct {
    session session;
    answering answering;
    chat_prompt prompt;
    reply *reply;

    reply_token step; /* the latest */
    uint32_t step_count;
    double prompt_seconds, decode_seconds;
} answer;

static void check(const setting *options, buffer *complaints) {
    static const option of_template[] = {
        OPT_SYSTEM,           OPT_TEMPLATE,           OPT_TEMPLATE_FILE,    OPT_TEMPLATE_VARIABLES, OPT_REASONING,
        OPT_REASONING_EFFORT, OPT_REASONING_PRESERVE, OPT_REASONING_FORMAT, OPT_REASONING_BUDGET,   OPT_BUDGET_MESSAGE};
    for (size_t i = 0; options[OPT_RAW].integer && i < COUNT_OF(of_template); i++) {
        const setting *s = &options[of_template[i]];
        if (s->source == FROM_FLAG) flags_complain(complaints, s->name, "needs the chat template, which --raw skips");
    }
    const setting *prompt = &options[OPT_PROMPT], *file = &options[OPT_PROMPT_FILE];
    if (prompt->source && file->source) flags_complain(complaints, file->name, "%s gives the prompt too", prompt->name);
    if (prompt->source && !*prompt->text) flags_complain(complaints, prompt->name, "the prompt is empty");
}

static bool encode(answer *a, const setting *options, slice text, error *err) {
    const answering *with = &a->answering;
    if (with->defaults.is_raw)
        return tokenizer_encode(with->tokenizer, text, ENCODE_BOS | ENCODE_SPECIALS, &a->prompt.tokens, err);
    if (!with->chat) return error_set(err, "the file has no chat template; use --raw to give the model plain text");
    json_t *messages = prompt_start_messages(options, err);
    bool ok = messages && prompt_add_message(messages, "user", text, err) &&
              chat_prepare(with->chat, &(chat_request){messages, with->variables}, &a->prompt, err);
    json_decref(messages);
    return ok;
}

static bool prepare(answer *a, const invocation *call, error *err) {
    session *s = &a->session;
    buffer text = {0};
    bool ok = session_open(s, call, engine_config_of(call->options), err) && answering_open(&a->answering, s, err) &&
              prompt_read(call->options, &text, err) && encode(a, call->options, (slice){text.data, text.size}, err);
    buffer_free(&text);
    return ok && (a->reply = answering_begin(&a->answering, s, &a->prompt, err));
}

/* Feeds the prompt at first, and then the latest token, and picks the next. */
static bool advance(answer *a, error *err) {
    engine *e = a->session.engine;
    const token_list *prompt = &a->prompt.tokens;
    bool is_first = engine_position(e, 0) == 0, has_candidates = reply_adjust(a->reply, engine_adjustments(e, 0));
    uint64_t start_ns = clock_now_ns();
    if (is_first ? !engine_prompt(e, 0, prompt->ids, prompt->count, err)
                 : !engine_step(e, &(token_run){0, &a->step.token, 1}, 1, err))
        return false;
    if (!sampler_check_logits(engine_candidates(e, 0), err)) return false;
    if (!has_candidates || !reply_pick(a->reply, engine_candidates(e, 0), &a->step)) {
        const float *logits = engine_logits(e, 0, err);
        if (!logits) return false;
        reply_pick_row(a->reply, logits, &a->step);
    }
    *(is_first ? &a->prompt_seconds : &a->decode_seconds) += clock_seconds_since(start_ns);
    a->step_count += !is_first;
    return a->step.finish != FINISH_ERROR || error_set(err, "%s", a->step.failure);
}

static bool write_answer(answer *a, error *err) {
    transcript out = {.is_exact_in_files = true};
    bool ok = true;
    while (ok && !a->step.finish) ok = advance(a, err) && transcript_write(&out, &a->step, err);
    transcript_end(&out);
    return ok;
}

static void report(const answer *a) {
    uint32_t token_count = reply_token_count(a->reply);
    size_t prompt_count = a->prompt.tokens.count;
    fputc('\n', stderr);
    if (a->step.finish == FINISH_LENGTH)
        log_line("notice: the answer was cut short: %s", answering_explain_cut(&a->answering, token_count));
    log_line("prompt: %zu tokens in %.2f s, %.1f tokens/s", prompt_count, a->prompt_seconds,
             (double)prompt_count / a->prompt_seconds);
    if (a->step_count) {
        log_line("answer: %u tokens in %.2f s, %.1f tokens/s", token_count, a->decode_seconds,
                 a->step_count / a->decode_seconds);
    }
    engine_stats stats = engine_report(a->session.engine);
    stats_print_experts(&stats, stderr);
}

static bool execute(const invocation *call, error *err) {
    answer a = {0};
    bool ok = prepare(&a, call, err) && session_load(&a.session, err) && write_answer(&a, err);
    if (ok) report(&a);
    ok = ok && piped_check_late_text(err);
    reply_destroy(a.reply);
    chat_prompt_free(&a.prompt);
    answering_close(&a.answering);
    session_close(&a.session);
    return ok;
}

const command run_command = {"run", "-m FILE [-p TEXT] [flags]", "Answers one prompt", FOR_RUN, check, execute};
