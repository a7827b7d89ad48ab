#include "cli/commands/check/report.h"

#include "cli/reports/profile.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

check_report check_report_begin(const char *model_path) {
    return (check_report){.model_path = model_path, .machine = json_object(), .checks = json_array()};
}

void check_report_end(check_report *r) {
    json_decref(r->machine);
    json_decref(r->checks);
}

void check_report_note(check_report *r, const char *key, json_t *value) {
    r->is_incomplete |= json_object_set_new(r->machine, key, value) != 0;
}

/* ---- Paths, which messages from below may hold. */

/* Replaces each word that starts with `start`, which may itself hold spaces. */
static void hide(error *text, const char *start, size_t size) {
    buffer kept = {0};
    const char *at = text->message;
    for (bool starts_word = true; size && *at;) {
        if (starts_word && strncmp(at, start, size) == 0) {
            const char *end = at + size + strcspn(at + size, " ");
            while (end > at + size && strchr(":;,.)'\"", end[-1])) end--;
            buffer_printf(&kept, "PATH");
            at = end;
        } else {
            starts_word = strchr(" :=('\"", *at) != NULL;
            buffer_append(&kept, at++, 1);
        }
    }
    if (kept.data || kept.failed) error_set(text, "%s", kept.failed ? "out of memory" : kept.data);
    buffer_free(&kept);
}

/* With its other shards, and as a message spells it. */
static void hide_path(error *text, const char *path) {
    if (!path) return;
    error spelt;
    error_set(&spelt, "%s", path);
    size_t size = strlen(spelt.message), shard_size = strlen("00001-of-00002.gguf");
    bool is_shard = size > shard_size && strncmp(spelt.message + size - strlen("-of-00002.gguf"), "-of-", 4) == 0;
    hide(text, spelt.message, is_shard ? size - shard_size : size);
}

static void hide_paths(error *text, const char *model_path) {
    char resolved[PATH_MAX];
    hide_path(text, model_path);
    hide_path(text, model_path ? realpath(model_path, resolved) : NULL);
    hide_path(text, realpath("/proc/self/exe", resolved));
    hide_path(text, getenv("XDG_RUNTIME_DIR"));
    hide_path(text, getenv("HOME"));
    hide_path(text, "/");
}

void check_report_add(check_report *r, const char *group, const char *name, bool passed, const error *detail) {
    error text = *detail;
    hide_paths(&text, r->model_path);
    json_t *check = json_pack("{ss ss sb so}", "name", name, "group", group, "passed", passed, "detail",
                              json_of_text(slice_of(text.message)));
    r->is_incomplete |= json_array_append_new(r->checks, check) != 0;
    r->failure_count += !passed;
}

/* ---- JSON. */

static json_t *json_of_timings(const check_report *r) {
    json_t *list = json_array();
    for (const kernel_times *kernel = r->times.kernels; kernel < r->times.kernels + r->times.kernel_count; kernel++) {
        for (const kernel_time *t = kernel->batches; t < kernel->batches + kernel->batch_count; t++) {
            json_array_append_new(
                list, json_pack("{ss si so sf sI sI ss?}", "kernel", kernel->name, "tokens", (int)t->token_count, "ns",
                                t->skipped ? json_null() : json_real(t->ns), "floor_ns", t->floor_ns, "bytes",
                                (json_int_t)t->bytes, "operations", (json_int_t)t->operations, "skipped", t->skipped));
        }
    }
    return list;
}

static bool print_json(const check_report *r, error *err) {
    json_t *out = json_pack("{sb}", "passed", r->failure_count == 0);
    json_object_update(out, r->machine);
    json_object_set(out, "checks", r->checks);
    if (r->has_ceilings) {
        json_object_set_new(out, "ceilings", json_of_ceilings(&r->limits));
        json_object_set_new(out, "timings", json_of_timings(r));
    }
    return json_print(out, stdout, err);
}

/* ---- Text. */

static const char *text_at(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static void print_machine(const json_t *machine) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)machine, key, value) {
        const char *unit = strstr(key, "_bytes");
        int size = (int)(unit ? (size_t)(unit - key) : strlen(key));
        for (int i = 0; i < 18; i++) putchar(i < size && key[i] != '_' ? key[i] : ' ');
        if (json_is_integer(value)) {
            puts(size_format((uint64_t)json_integer_value(value)).text);
        } else if (json_is_boolean(value)) {
            puts(json_is_true(value) ? "yes" : "no");
        } else {
            puts(json_string_value(value));
        }
    }
}

static bool has_passed(const json_t *check) {
    return json_is_true(json_object_get(check, "passed"));
}

/* A line for each group, then one for each failure in it. The model's few checks have figures worth a line too. */
static void print_checks(const json_t *checks) {
    for (size_t first = 0, end; first < json_array_size(checks); first = end) {
        const char *group = text_at(json_array_get(checks, first), "group");
        size_t passed_count = 0;
        for (end = first; end < json_array_size(checks); end++) {
            if (strcmp(text_at(json_array_get(checks, end), "group"), group) != 0) break;
            passed_count += has_passed(json_array_get(checks, end));
        }
        printf("%-18s%zu of %zu passed\n", group, passed_count, end - first);
        for (size_t i = first; i < end; i++) {
            const json_t *check = json_array_get(checks, i);
            if (has_passed(check) && strcmp(group, "model") != 0) continue;
            printf("  %s ", has_passed(check) ? "passed" : "FAILED");
            for (const char *c = text_at(check, "name"); *c; c++) putchar(*c == '_' ? ' ' : *c);
            printf(": %s\n", text_at(check, "detail"));
        }
    }
}

static void print_ceilings(const ceilings *c, bool is_gpu) {
    printf("\n%-18s%.1f GB/s\n", "RAM", c->ram_rate / 1e9);
    if (!is_gpu) return;
    printf("%-18s%.1f GB/s\n%-18s%.1f GB/s\n", "VRAM", c->device_rate / 1e9, "link", c->link_rate / 1e9);
    printf("%-18s%.1f us\n", "an empty kernel", c->kernel_ns / 1e3);
    if (c->mailbox_ns > 0) printf("%-18s%.1f us\n", "the mailbox", c->mailbox_ns / 1e3);
}

static void print_timings(const check_report *r) {
    printf("\nMicroseconds at Qwen3.6's shapes, and as a multiple of the floor:\n");
    printf("%-20s%14s%14s%14s%17s\n", "", "1 token", "4 tokens", "16 tokens", "a prompt of 512");
    for (const kernel_times *kernel = r->times.kernels; kernel < r->times.kernels + r->times.kernel_count; kernel++) {
        printf("%-20s", kernel->name);
        for (const kernel_time *t = kernel->batches; t < kernel->batches + kernel->batch_count; t++) {
            double us = t->ns / 1e3, ratio = t->ns / t->floor_ns;
            error cell;
            error_set(&cell, "%.*f %4.*fx", us < 1000, us, ratio < 100, ratio);
            printf(" %*s", t->token_count > MOST_STEP_TOKENS ? 16 : 13, t->skipped ? t->skipped : cell.message);
        }
        putchar('\n');
    }
}

bool check_report_print(const check_report *r, bool as_json, error *err) {
    if (r->is_incomplete) return error_of_memory(err);
    if (as_json) return print_json(r, err);
    print_machine(r->machine);
    putchar('\n');
    print_checks(r->checks);
    if (r->has_ceilings) {
        print_ceilings(&r->limits, json_is_true(json_object_get(r->machine, "is_gpu")));
        print_timings(r);
    }
    if (r->failure_count) {
        printf("\n%u of %zu checks FAILED.\n", r->failure_count, json_array_size(r->checks));
    } else {
        printf("\nAll %zu checks passed.\n", json_array_size(r->checks));
    }
    return true;
}
