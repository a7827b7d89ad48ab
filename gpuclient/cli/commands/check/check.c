/* `expert check`: all that can be learnt of a machine, and of a model on it. It goes on past a failure. */
#include "backend/check/check.h"
#include "cli/commands/check/model_checks.h"
#include "cli/flags/load.h"

#include <string.h>
#include <strings.h>
#include <sys/utsname.h>

#define TIMINGS_NS (80 * NS_PER_SECOND)

typedef struct {
    const setting *only;
    check_report report;
    uint32_t thread_count;
    backend *cpu, *card; /* the second may be NULL */
} inspection;

/* ---- --only. */

static bool next_word(const char **list, slice *word) {
    *list += strspn(*list, ", ");
    *word = (slice){*list, strcspn(*list, ", ")};
    *list += word->size;
    return word->size > 0;
}

static bool has_word(const char *list, slice wanted) {
    for (slice word; next_word(&list, &word);) {
        if (word.size == wanted.size && strncasecmp(word.data, wanted.data, word.size) == 0) return true;
    }
    return false;
}

static bool is_named(const setting *only, const char *group) {
    return only->source && has_word(only->text, slice_of(group));
}

static bool is_wanted(const inspection *in, const char *group) {
    return !in->only->source || is_named(in->only, group);
}

static bool asks_for_card(const setting *only) {
    for (const check_group *group = check_groups; group->name; group++) {
        if (group->needs_card && is_named(only, group->name)) return true;
    }
    return false;
}

static void check_flags(const setting *options, buffer *complaints) {
    const setting *only = &options[OPT_ONLY];
    if (!only->source) return;
    error known = {0};
    for (const check_group *g = check_groups; g->name; g++) error_set(&known, "%s%s, ", known.message, g->name);
    error_set(&known, "%sspeed, model", known.message);
    const char *list = only->text;
    slice word;
    next_word(&list, &word);
    do {
        if (has_word(known.message, word)) continue;
        flags_complain(complaints, only->name, "'%.*s' is not one of %s", SLICE_ARGS(word), known.message);
    } while (next_word(&list, &word));
    if (is_named(only, "speed") && options[OPT_QUICK].integer) {
        flags_complain(complaints, only->name, "--quick leaves speed out");
    }
    if (is_named(only, "model") && !options[OPT_MODEL].source && !options[OPT_HUB_MODEL].source) {
        flags_complain(complaints, only->name, "model needs -m");
    }
}

/* ---- The machine. */

static void note_text(inspection *in, const char *key, slice text) {
    error line; /* without control characters */
    error_set(&line, "%.*s", SLICE_ARGS(text));
    check_report_note(&in->report, key, json_of_text(slice_of(line.message)));
}

/* Only the number: what follows it may be a builder's name. */
static void note_version(inspection *in, const char *key, const char *text) {
    note_text(in, key, (slice){text, strspn(text, "0123456789.")});
}

static void note_card(inspection *in) {
    static const struct {
        uint32_t path;
        const char *name;
    } kernels[] = {{FAST_PRODUCTS, "products, experts"},
                   {FAST_ATTENTION, "attention"},
                   {FAST_SPLITS, "decode attention"},
                   {FAST_DELTANET, "deltanet"}};
    backend *card = in->card;
    uint64_t free_bytes, held_bytes;
    card->measure_memory(card, &free_bytes, &held_bytes);
    free_bytes += held_bytes;
    check_report_note(&in->report, "vram_bytes", json_integer((json_int_t)card->vram_bytes));
    check_report_note(&in->report, "free_vram_bytes", json_integer((json_int_t)free_bytes));

    buffer names = {0}, driver = {0};
    for (size_t i = 0; i < COUNT_OF(kernels); i++) {
        if (*card->fast_paths & kernels[i].path) buffer_printf(&names, "%s%s", names.size ? ", " : "", kernels[i].name);
    }
    note_text(in, "fast_kernels", slice_of(names.data ? names.data : "none"));
    check_report_note(&in->report, "early_starts", json_boolean(card->starts_early && *card->starts_early));
    if (buffer_read_file(&driver, "/sys/module/nvidia/version", KIB, &(error){0}) && driver.data) {
        note_version(in, "driver", driver.data);
    }
    buffer_free(&names);
    buffer_free(&driver);
}

static void note_machine(inspection *in) {
    struct utsname system;
    note_text(in, "version", slice_of(EXPERTD_VERSION));
    note_text(in, "device", slice_of((in->card ? in->card : in->cpu)->description));
    check_report_note(&in->report, "is_gpu", json_boolean(in->card));
    if (in->card) note_card(in);
    note_text(in, "cpu", slice_of(in->cpu->description));
    uint64_t ram_bytes = host_available_bytes(&(error){0}); /* no limit is known without /proc */
    if (ram_bytes <= INT64_MAX) check_report_note(&in->report, "free_ram_bytes", json_integer((json_int_t)ram_bytes));
    if (uname(&system) == 0) note_version(in, "linux", system.release);
    check_report_note(&in->report, "wsl", json_boolean(host_is_wsl()));
    if (in->only->source) note_text(in, "only", slice_of(in->only->text));
}

/* Other commands take the CPU for a card that is too old, as for none. Here it is one that cannot be used. */
static void open_card(inspection *in, const engine_config *config) {
    choice device_layers = config->settings.device_layers;
    error why = {"-ngl 0 asks for the CPU"};
    bool wants_card = !device_layers.source || device_layers.value;
    bool is_absent = true;
    if (wants_card) in->card = backend_open_cuda(&is_absent, &why);
    bool is_too_old = wants_card && is_absent && backend_sees_cuda_card();
    if (in->card && in->card->starts_early && config->forbids_early_starts) *in->card->starts_early = false;
    note_machine(in);
    if (in->card) {
        check_report_add(&in->report, "card", "the_card_opens", true, &(error){0});
    } else if (is_absent && !is_too_old && !asks_for_card(in->only)) {
        note_text(in, "no_card", slice_of(why.message));
    } else {
        check_report_add(&in->report, "card", "the_card_opens", false, &why);
    }
}

/* ---- The checks. */

static bool is_lost(backend *b) {
    return b->is_gpu && b->is_lost(b);
}

/* A lost card would fail every later check in the same words. */
static void run_group(inspection *in, const check_group *group, backend *b) {
    bool is_beside_card = in->card && b != in->card;
    error label, name, detail;
    error_set(&label, "%s%s", group->name, is_beside_card ? ", CPU" : "");
    if (!is_lost(b)) log_line("checking %s", label.message);
    for (const check_case *c = group->cases; c->name && !is_lost(b); c++) {
        error_set(&name, "%s%s", c->name, is_beside_card ? "_on_the_cpu" : "");
        check_report_add(&in->report, label.message, name.message, check_run(c, b, NULL, &detail), &detail);
    }
}

static void check_ops(inspection *in) {
    for (const check_group *group = check_groups; group->name; group++) {
        if (!is_wanted(in, group->name)) continue;
        if (in->card) run_group(in, group, in->card);
        if (in->card ? group->is_daemons_work : !group->needs_card) run_group(in, group, in->cpu);
    }
}

/* No speed is a failure: only a kernel that cannot run at its full size is. */
static void measure(inspection *in, backend *b) {
    check_report *r = &in->report;
    error err;
    log_line("measuring the machine");
    r->has_ceilings = ceilings_measure(&r->limits, b, in->thread_count, &err);
    check_report_add(r, "speed", "the_ceilings_are_measured", r->has_ceilings, r->has_ceilings ? &(error){0} : &err);
    if (!r->has_ceilings) return;

    log_line("timing the kernels");
    bool all_ran = timings_measure(&r->times, b, &r->limits, TIMINGS_NS, &err);
    check_report_add(r, "speed", "the_hot_kernels_run_at_full_size", all_ran, all_ran ? &(error){0} : &err);
}

/* Returns whether a model may use it next. */
static bool close_card(inspection *in) {
    if (!in->card) return false;
    bool works = !is_lost(in->card);
    if (!works) {
        error why = {"a fault ended its context, so its later checks did not run"};
        check_report_add(&in->report, "card", "the_card_still_answers", false, &why);
    }
    in->card->destroy(in->card);
    in->card = NULL;
    return works;
}

static void check_model(inspection *in, const gguf *file, engine_config config, bool has_card) {
    slice architecture;
    if (gguf_string(gguf_find_key(file, "general.architecture"), &architecture)) {
        note_text(in, "architecture", architecture);
    }
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < gguf_shard_count(file); i++) bytes += gguf_measure_shard(file, i).file_bytes;
    check_report_note(&in->report, "model_bytes", json_integer((json_int_t)bytes));

    error detail;
    check_report_add(&in->report, "model", "every_tensor_is_finite", check_tensors(file, in->cpu, &detail), &detail);
    check_logits(&in->report, file, config, has_card);
}

static bool execute(const invocation *call, error *err) {
    engine_config config = engine_config_of(call->options);
    inspection in = {.only = &call->options[OPT_ONLY]};
    in.thread_count = config.thread_count ? config.thread_count : host_cpu_count();
    if (!is_wanted(&in, "model")) config.model_path = NULL;
    in.cpu = backend_open_cpu(in.thread_count, err);
    if (!in.cpu) return false;
    in.report = check_report_begin(config.model_path);

    /* First, so that a mistyped path shows at once. */
    error unopened;
    gguf *file = config.model_path ? gguf_open(config.model_path, &unopened) : NULL;
    if (config.model_path && !file) log_line("%s", unopened.message);

    open_card(&in, &config);
    check_ops(&in);
    backend *device = in.card ? in.card : in.cpu;
    if (!call->options[OPT_QUICK].integer && is_wanted(&in, "speed") && !is_lost(device)) measure(&in, device);
    bool has_card = close_card(&in);
    if (file) check_model(&in, file, config, has_card);
    if (config.model_path && !file) check_report_add(&in.report, "model", "the_model_opens", false, &unopened);

    uint32_t failure_count = in.report.failure_count;
    bool ok = check_report_print(&in.report, call->options[OPT_JSON].integer, err) &&
              (!failure_count || error_set(err, "%u check%s failed", failure_count, failure_count == 1 ? "" : "s"));
    gguf_close(file);
    check_report_end(&in.report);
    in.cpu->destroy(in.cpu);
    return ok;
}

const command check_command = {
    .name = "check",
    .usage = "[-m FILE] [--quick] [--json]",
    .summary = "Tests and times this machine, and prints a report to post",
    .bit = FOR_CHECK,
    .check = check_flags,
    .execute = execute,
};
