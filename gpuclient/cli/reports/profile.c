#include "cli/reports/profile.h"

enum { TIME_CLOCK = TIME_CATEGORIES, TIME_TOTAL, LINE_COUNT };

static const struct {
    const char *key, *label;
} names[LINE_COUNT] = {
    [TIME_DENSE] = {"dense", "dense"},
    [TIME_ATTENTION] = {"attention", "attention"},
    [TIME_HITS] = {"hits", "hits"},
    [TIME_COPIES] = {"copies", "waiting for copies"},
    [TIME_DAEMON] = {"daemon", "waiting for the daemon"},
    [TIME_SMALL] = {"small", "small ops"},
    [TIME_GAPS] = {"gaps", "gaps"},
    [TIME_CLOCK] = {"clock", "the profile's clock"},
    [TIME_TOTAL] = {"total", "total"},
};

/* A line of the report, for one decode step. */
typedef struct {
    double ns, bytes, floor_ns;
} line;

static double mean_expert_bytes(const catalog *c) {
    uint64_t layer_count = 0;
    for (uint32_t i = 0; c && i < c->layer_count; i++) layer_count += c->layers[i].has_experts;
    return layer_count ? (double)c->host_bytes / (double)(layer_count * c->expert_count) : 0;
}

static void move_time(line *to, line *from, double ns) {
    ns = MIN(ns, from->ns);
    from->ns -= ns;
    to->ns += ns;
}

static double limiting_rate(const ceilings *machine, int category) {
    if (category == TIME_COPIES) return machine->link_rate;
    if (category == TIME_DAEMON) return machine->ram_rate;
    return machine->device_rate;
}

static void list_lines(line *lines, const profile_report *r) {
    const experts_stats *x = &r->stats.experts;
    double step_count = r->step_count, expert_bytes = mean_expert_bytes(r->plan->experts.catalog);
    for (int i = 0; i < TIME_CATEGORIES; i++) {
        const profile_bucket *bucket = &r->totals.buckets[i];
        lines[i] = (line){.ns = (double)bucket->ns / step_count, .bytes = (double)bucket->bytes / step_count};
        move_time(&lines[TIME_CLOCK], &lines[i], (double)bucket->sample_count * r->machine.kernel_ns / step_count);
    }
    /* With no graph it is the host that waits, between two ops. */
    if (!r->stats.uses_graphs) move_time(&lines[TIME_DAEMON], &lines[TIME_GAPS], (double)x->blocked_ns / step_count);
    lines[TIME_COPIES].bytes = (double)x->copied * expert_bytes / step_count;
    lines[TIME_DAEMON].bytes = (double)x->computed * expert_bytes / step_count;

    line *total = &lines[TIME_TOTAL];
    for (int i = 0; i < TIME_TOTAL; i++) {
        lines[i].floor_ns = lines[i].bytes * NS_PER_SECOND / limiting_rate(&r->machine, i);
        total->ns += lines[i].ns;
        total->bytes += lines[i].bytes;
    }
    /* Hits, copies and the daemon can all run at once. */
    double miss_ns = MAX(lines[TIME_COPIES].floor_ns, lines[TIME_DAEMON].floor_ns);
    total->floor_ns =
        lines[TIME_DENSE].floor_ns + lines[TIME_ATTENTION].floor_ns + MAX(lines[TIME_HITS].floor_ns, miss_ns);
}

json_t *json_of_ceilings(const ceilings *c) {
    return json_pack("{sf sf sf sf sf}", "device_bytes_per_second", c->device_rate, "link_bytes_per_second",
                     c->link_rate, "ram_bytes_per_second", c->ram_rate, "kernel_ns", c->kernel_ns, "mailbox_ns",
                     c->mailbox_ns);
}

json_t *profile_report_json(const profile_report *r) {
    line lines[LINE_COUNT] = {0};
    list_lines(lines, r);
    json_t *out = json_pack("{so}", "ceilings", json_of_ceilings(&r->machine));
    for (int i = 0; i < LINE_COUNT; i++) {
        json_object_set_new(out, names[i].key,
                            json_pack("{sf sI sf}", "ns", lines[i].ns, "bytes", (json_int_t)lines[i].bytes, "floor_ns",
                                      lines[i].floor_ns));
    }
    return out;
}

void profile_report_print(const profile_report *r, FILE *out) {
    line lines[LINE_COUNT] = {0};
    list_lines(lines, r);
    fprintf(out, "\n%-22s %10s %6s %11s %10s\n", "a decode step", "ms", "share", "bytes", "floor, ms");
    for (int i = 0; i < LINE_COUNT; i++) {
        fprintf(out, "%-22s %10.3f %5.1f%%", names[i].label, lines[i].ns / NS_PER_MS,
                100 * lines[i].ns / lines[TIME_TOTAL].ns);
        if (lines[i].bytes > 0)
            fprintf(out, " %11s %10.3f", size_format((uint64_t)lines[i].bytes).text, lines[i].floor_ns / NS_PER_MS);
        fputc('\n', out);
    }
    fprintf(out, "floors at %.1f GB/s of the device's memory, %.1f of the link and %.1f of RAM\n",
            r->machine.device_rate / 1e9, r->machine.link_rate / 1e9, r->machine.ram_rate / 1e9);
}
