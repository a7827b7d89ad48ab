#include "cli/flags/load.h"
#include "cli/terminal/output.h"
#include "text/sampler/sampler.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    session session;
    token_list tokens;
    size_t prefill;
    uint64_t random; /* for the other sequences' tokens */
    const char *path;
    FILE *out;
    engine_stats first;
} feed;

/* "1,2,3", or "[1, 2, 3]" as `tokenize` prints them. */
static bool parse_tokens(const char *text, token_list *out) {
    static const char separators[] = "[], \t\r\n";
    for (char *end; *(text += strspn(text, separators)); text = end) {
        unsigned long long id = strtoull(text, &end, 10);
        if (!isdigit((unsigned char)*text) || id >= NO_TOKEN) return false;
        token_list_append(out, (uint32_t)id);
    }
    return out->count && !out->failed;
}

static void check(const setting *options, buffer *complaints) {
    const setting *given = &options[OPT_TOKENS], *prefill = &options[OPT_PREFILL];
    token_list tokens = {0};
    if (!given->source || !parse_tokens(given->text, &tokens)) {
        flags_complain(complaints, "--tokens", "a list of ids is needed, such as 1,2,3");
    } else if ((size_t)prefill->integer > tokens.count) {
        flags_complain(complaints, prefill->name, "%" PRId64 " is more than the %zu ids", prefill->integer,
                       tokens.count);
    }
    if (!options[OPT_OUTPUT].source) flags_complain(complaints, "-o", "a file for the logits is needed");
    token_list_free(&tokens);
}

static bool check_tokens(const feed *f, error *err) {
    uint32_t vocabulary = f->session.plan->facts.vocabulary;
    for (size_t i = 0; i < f->tokens.count; i++) {
        if (f->tokens.ids[i] < vocabulary) continue;
        return error_set(err, "--tokens: the id %u is past the vocabulary of %u", f->tokens.ids[i], vocabulary);
    }
    return session_check_room(&f->session, "--tokens", f->tokens.count, err);
}

static uint32_t random_token(feed *f) {
    return (uint32_t)(random_next(&f->random) % f->session.plan->facts.vocabulary);
}

static bool write_row(feed *f, uint32_t row, error *err) {
    size_t count = f->session.plan->facts.vocabulary;
    if (!sampler_check_logits(engine_candidates(f->session.engine, row), err)) return false;
    const float *logits = engine_logits(f->session.engine, row, err);
    return logits && (fwrite(logits, sizeof *logits, count, f->out) == count || error_from_errno(err, "%s", f->path));
}

/* Ours is sequence 0. The others get shorter prompts, so that a step holds several positions. */
static bool feed_prompts(feed *f, error *err) {
    engine *e = f->session.engine;
    bool ok = engine_prompt(e, 0, f->tokens.ids, f->prefill, err) && write_row(f, 0, err);
    for (uint32_t sequence = 1; ok && sequence < f->session.plan->model.sequence_count; sequence++) {
        token_list other = {0};
        for (size_t i = 0; i <= f->prefill / (sequence + 1); i++) token_list_append(&other, random_token(f));
        ok = other.failed ? error_of_memory(err) : engine_prompt(e, sequence, other.ids, other.count, err);
        token_list_free(&other);
    }
    f->first = engine_report(e);
    return ok;
}

/* Ours moves through the rows, step by step. */
static bool feed_steps(feed *f, error *err) {
    uint32_t count = f->session.plan->model.sequence_count;
    for (size_t position = f->prefill; position < f->tokens.count; position++) {
        uint32_t sequences[MOST_SEQUENCES], tokens[MOST_SEQUENCES], our_row = (uint32_t)(position % count);
        for (uint32_t row = 0; row < count; row++) {
            sequences[row] = (row + count - our_row) % count;
            tokens[row] = row == our_row ? f->tokens.ids[position] : random_token(f);
        }
        if (!engine_step(f->session.engine, sequences, tokens, count, err) || !write_row(f, our_row, err)) return false;
        if (position == f->prefill) f->first = engine_report(f->session.engine);
    }
    return true;
}

static bool open_output(FILE **file, const char *path, error *err) {
    return (*file = fopen(path, "wbe")) || error_from_errno(err, "%s", path);
}

/* Keeps an earlier failure. */
static bool close_output(FILE *file, const char *path, bool ok, error *err) {
    return (!file || fclose(file) == 0 || (ok && error_from_errno(err, "%s", path))) && ok;
}

static bool write_stats(const feed *f, const char *path, error *err) {
    engine_stats last = engine_report(f->session.engine);
    FILE *file;
    if (!open_output(&file, path, err)) return false;
    json_t *stats = json_of_stats(&last);
    json_object_set_new(stats, "first_vram_bytes", json_integer((json_int_t)f->first.vram_bytes));
    json_object_set_new(stats, "first_ram_bytes", json_integer((json_int_t)f->first.ram_bytes));
    return close_output(file, path, json_print(stats, file, err), err);
}

static bool execute(const invocation *call, error *err) {
    const setting *options = call->options;
    feed f = {.path = options[OPT_OUTPUT].text};
    bool ok = parse_tokens(options[OPT_TOKENS].text, &f.tokens) || error_of_memory(err);
    f.prefill = (size_t)option_or(&options[OPT_PREFILL], (int64_t)f.tokens.count);
    engine_config config = engine_config_of(options);
    config.starts_warm = options[OPT_WARM_START].integer; /* arbitrary ids would spoil the user's counts */
    ok = ok && session_open(&f.session, call, config, err) && check_tokens(&f, err) && session_load(&f.session, err) &&
         open_output(&f.out, f.path, err) && feed_prompts(&f, err) && feed_steps(&f, err) &&
         (!options[OPT_STATS].source || write_stats(&f, options[OPT_STATS].text, err));
    ok = close_output(f.out, f.path, ok, err);
    session_close(&f.session);
    token_list_free(&f.tokens);
    return ok;
}

const command logits_command = {"logits",
                                "-m FILE --tokens 1,2,3 --prefill N -o FILE [flags]",
                                "Writes the logits of the prompt's last id, and of each later one",
                                FOR_LOGITS,
                                check,
                                execute};
