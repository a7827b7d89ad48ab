/* Times a running daemon as a client sees it: one token's COMPUTE, and FETCH of whole experts. Prints JSON. */
#include "experts/daemons/remote.h"
#include "ops/ops.h"
#include "tool/tool.h"

#include <stdio.h>
#include <stdlib.h>

enum { HELP, EXPERTS, KEY_FILE, MISSES };
enum { ROUNDS = 41, REQUESTS_A_ROUND = 10, MOST_MISSES = 16 };

static const flag flags[] = {
    [HELP] = {"-h --help", FLAG_SWITCH, .help = "Print this"},
    [EXPERTS] = {"--experts", FLAG_TEXT, "ENDPOINT", .help = "A daemon that no other client is using"},
    [KEY_FILE] = {"--key-file", FLAG_TEXT, "FILE", .help = "Its key"},
    [MISSES] = {"--misses", FLAG_INTEGER, "N", .help = "Experts in a COMPUTE (default: 2)", .least = 1,
                .most = MOST_MISSES},
};

typedef struct {
    remote *daemon;
    const catalog *catalog;
    uint32_t layer;
    uint64_t seed;
} requester;

static uint32_t any_expert(requester *r) {
    return (uint32_t)(random_next(&r->seed) % r->catalog->expert_count);
}

static bool read_compute_us(const requester *r, double *total_us, error *err) {
    wire_status status = {0};
    slice path;
    bool ok = remote_status(r->daemon, &status, &path, err);
    *total_us = (double)status.compute_ns / 1e3;
    return ok;
}

/* The daemon tells only its total time, so each round gives a mean, and the result is the median of those. */
static bool measure_compute(requester *r, uint32_t misses, float *rows, error *err) {
    wire_compute request = {.layer = r->layer, .act = {.kind = ACT_SILU}, .token_count = 1, .use_count = misses};
    slice input = {(const char *)rows, sizeof(float) * r->catalog->width};
    for (uint32_t i = 0; i < r->catalog->width; i++) rows[i] = (float)(random_fraction(&r->seed) - 0.5);
    double trip_us[ROUNDS], compute_us[ROUNDS], before_us, after_us;
    for (int round = 0; round < ROUNDS; round++) {
        if (!read_compute_us(r, &before_us, err)) return false;
        uint64_t start_ns = clock_now_ns();
        for (int i = 0; i < REQUESTS_A_ROUND; i++) {
            for (uint32_t use = 0; use < misses; use++) request.uses[use].expert = any_expert(r);
            if (!remote_begin_compute(r->daemon, &request, &input, 1, err) ||
                !remote_end_compute(r->daemon, rows + r->catalog->width, err)) {
                return false;
            }
        }
        trip_us[round] = 1e6 * clock_seconds_since(start_ns) / REQUESTS_A_ROUND;
        if (!read_compute_us(r, &after_us, err)) return false;
        compute_us[round] = (after_us - before_us) / REQUESTS_A_ROUND;
    }
    printf("{\"request_bytes\": %zu, \"reply_bytes\": %zu, \"round_trip_us\": %.1f, \"compute_us\": %.1f, ",
           sizeof(wire_header) + wire_compute_bytes(&request).size + input.size,
           sizeof(wire_header) + misses * input.size, tool_median(trip_us, ROUNDS), tool_median(compute_us, ROUNDS));
    return true;
}

static bool measure_fetch(requester *r, uint8_t *to, error *err) {
    uint64_t bytes = 0, start_ns = clock_now_ns();
    while (clock_seconds_since(start_ns) < 1) {
        if (!remote_fetch(r->daemon, r->layer, any_expert(r), to, err)) return false;
        bytes += r->catalog->layers[r->layer].layout.bytes;
    }
    printf("\"fetch_bytes_per_second\": %.0f}\n", (double)bytes / clock_seconds_since(start_ns));
    return true;
}

static bool measure(remote *daemon, const catalog *c, uint32_t misses, error *err) {
    remote_set_catalog(daemon, c);
    if (!remote_join(daemon, err)) return false;
    requester r = {.daemon = daemon, .catalog = c, .layer = remote_welcome(daemon)->last_layer};
    while (r.layer && !c->layers[r.layer].has_experts) r.layer--;
    void *scratch = alloc_zeroed(MAX(c->layers[r.layer].layout.bytes, sizeof(float) * (1 + misses) * c->width), err);
    bool ok = scratch && measure_compute(&r, misses, scratch, err) && measure_fetch(&r, scratch, err);
    free(scratch);
    return ok;
}

static bool run(const setting *settings, error *err) {
    shared_key key;
    const char *key_path = settings[KEY_FILE].text;
    if (key_path && !key_read_file(&key, key_path, err)) return false;
    remote_config config = {
        .endpoint = settings[EXPERTS].text, .timeout_ns = 30 * NS_PER_SECOND, .key = key_path ? &key : NULL};
    remote *daemon = remote_open(&config, err);
    gguf *file = daemon ? remote_open_model(daemon, err) : NULL;
    catalog *c = file ? catalog_create(file, err) : NULL;
    bool ok = c && measure(daemon, c, settings[MISSES].source ? (uint32_t)settings[MISSES].integer : 2, err);
    remote_close(daemon);
    catalog_destroy(c);
    gguf_close(file);
    return ok;
}

int main(int argc, char **argv) {
    tool t = {
        .name = "link_speed",
        .needed_usage = "--experts ENDPOINT",
        .purpose = "Times a daemon's COMPUTE and FETCH, over any transport.",
        .flags = {.flags = flags, .count = COUNT_OF(flags)},
        .needed_flag = EXPERTS,
        .help_flag = HELP,
        .run = run,
    };
    return tool_main(&t, argc, argv);
}
