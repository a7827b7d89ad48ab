#include "cli/reports/plan.h"

#include <string.h>

enum { BAR_WIDTH = 48, SETTING_COLUMNS = 2 };

/* A pool has the same mark in the bar and in the rows below it. */
static const char marks[MOST_PLAN_POOLS + 1] = "#=+*%o~x@&:^$sv<>/!?";

/* The whole bar is `scale_bytes`, and dots are what is left of them. */
static void print_bar(const plan *p, memory_tier where, uint64_t scale_bytes, FILE *out) {
    char bar[BAR_WIDTH + 1] = {0};
    memset(bar, '.', BAR_WIDTH);
    uint64_t sum_bytes = 0;
    for (uint32_t i = 0, mark = 0, cell = 0; i < p->pool_count; i++) {
        if (p->pools[i].where != where) continue;
        sum_bytes += p->pools[i].bytes;
        double end = BAR_WIDTH * (double)sum_bytes / (double)scale_bytes;
        while (cell < BAR_WIDTH && (cell + 0.5 < end || !cell)) bar[cell++] = marks[mark];
        mark++;
    }
    fprintf(out, "[%s]", bar);
}

static void print_tier(const session *s, memory_tier where, FILE *out) {
    static const char *const titles[] = {"VRAM", "RAM", "daemon", "file"};
    const plan *p = s->plan;
    uint64_t total_bytes = p->totals[where];
    if (!total_bytes) return;
    /* The places in host memory share one scale, so that their bars compare. */
    uint64_t host_bytes = p->totals[TIER_RAM] + p->totals[TIER_DAEMON] + p->totals[TIER_FILE];
    fprintf(out, "\n%-7s", titles[where]);
    print_bar(p, where, where == TIER_VRAM ? MAX(total_bytes, p->budget.vram_bytes) : host_bytes, out);
    fprintf(out, " %s", size_format(total_bytes).text);
    if (where == TIER_VRAM) {
        fprintf(out, " of %s (%s)\n", size_format(p->budget.vram_bytes).text, engine_budget_origin(s->engine));
    } else if (where == TIER_RAM) {
        fputs(", the client's own\n", out);
    } else if (where == TIER_DAEMON) {
        fputs(" of expertd's RAM\n", out);
    } else {
        fputs(" on disk: pages come and go, as the system needs RAM\n", out);
    }
    for (uint32_t i = 0, mark = 0; i < p->pool_count; i++) {
        const plan_pool *each = &p->pools[i];
        if (each->where != where) continue;
        fprintf(out, "     %c %-19s%11s  %s\n", marks[mark++], each->name, size_format(each->bytes).text, each->detail);
    }
}

static const char *string_at(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static void print_settings(json_t *settings, FILE *out) {
    size_t column = 0;
    const char *key;
    json_t *entry;
    json_object_foreach(settings, key, entry) {
        json_t *value = json_object_get(entry, "value");
        size_text number = size_format((uint64_t)json_integer_value(value));
        if (!strstr(key, "_bytes")) snprintf(number.text, sizeof number.text, "%lld", json_integer_value(value));
        bool is_last = ++column % SETTING_COLUMNS == 0 || column == json_object_size(settings);
        fprintf(out, is_last ? "  %-23s %11s  %s\n" : "  %-23s %11s  %-13s", string_at(entry, "flag"),
                json_is_string(value) ? json_string_value(value) : number.text, string_at(entry, "source"));
    }
}

static void print_verdict(const plan *p, const json_t *remedy, FILE *out) {
    if (p->fits) return;
    fprintf(out, "It does not fit: %s too much for %s.", size_format(p->shortfall_bytes).text,
            p->short_tier == TIER_VRAM ? "VRAM" : "RAM");
    if (p->daemon_ram_bytes) {
        fprintf(out,
                " This fits, with a daemon that leaves some experts on disk. Start it:\n\n  %s\n\nand once it is "
                "ready:\n\n  %s\n\n",
                string_at(remedy, "daemon_command"), string_at(remedy, "command"));
    } else if (json_is_object(remedy)) {
        fprintf(out, " This fits:\n\n  %s\n\n", string_at(remedy, "command"));
    } else {
        fputs(" No flag makes up for that.\n", out);
    }
    if (p->needs_other_daemon)
        fputs("Another host can hold all the experts: run expertd there, and use --experts.\n", out);
}

bool plan_print(const session *s, FILE *out, error *err) {
    json_t *report = plan_json(s);
    if (!report) return error_of_memory(err);
    error title; /* a path may hold control characters */
    error_set(&title, "%s (%s) on %s", s->config.model_path, s->plan->facts.architecture, engine_device(s->engine));
    fprintf(out, "%s\n", title.message);
    for (memory_tier where = 0; where < TIER_COUNT; where++) print_tier(s, where, out);
    fputc('\n', out);
    print_settings(json_object_get(report, "settings"), out);
    fputc('\n', out);

    size_t index;
    json_t *notice;
    json_array_foreach(json_object_get(report, "notices"), index, notice) {
        fprintf(out, "notice: %s\n", json_string_value(notice));
    }
    print_verdict(s->plan, json_object_get(report, "remedy"), out);
    json_decref(report);
    return true;
}
