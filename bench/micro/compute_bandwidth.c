/* Measures how fast a real daemon's COMPUTE reads experts, against the machine's read bandwidth in the same run.
 * The two take turns in short rounds and each keeps its best trial, so that other load on the machine favours neither.
 */
#include "backend/profile/profile.h"
#include "cpu/cpu.h"
#include "experts/daemons/remote.h"
#include "tool/tool.h"

#include <stdio.h>
#include <stdlib.h>

enum { MODEL, THREADS, ROUNDS, HELP };
enum { DEFAULT_ROUNDS = 20, TRIALS = RAM_READ_WAYS };
#define TRIAL_BYTES (256 * MIB)
#define ROUND_BYTES (TRIALS * TRIAL_BYTES)

static const flag flags[] = {
    [MODEL] = {"-m --model", FLAG_TEXT, "FILE", .help = "A GGUF file whose experts are far larger than the caches"},
    [THREADS] = {"-t --threads", FLAG_INTEGER, "N", .help = "For both sides (default: one a core)", .least = 1,
                 .most = 1024},
    [ROUNDS] = {"-r --rounds", FLAG_INTEGER, "N", .help = "Rounds of 8 trials of 256 MiB a side (default: 20)",
                .least = 1, .most = 10000},
    [HELP] = {"-h --help", FLAG_SWITCH, .help = "Print this"},
};

/* ---- The daemon: one token's requests, layer after layer, timed at the client. */

typedef struct {
    const catalog *catalog;
    remote *daemon;
    uint32_t top_k;
    float *input, *rows;
    uint64_t seed;
} requester;

static void choose_experts(requester *r, wire_compute *request) {
    bool is_chosen[MOST_EXPERTS] = {0};
    while (request->use_count < r->top_k) {
        uint32_t expert = (uint32_t)(random_next(&r->seed) % r->catalog->expert_count);
        if (!is_chosen[expert]) request->uses[request->use_count++] = (wire_use){.expert = expert};
        is_chosen[expert] = true;
    }
}

static bool measure_compute(requester *r, double *rate, error *err) {
    const catalog *c = r->catalog;
    slice input = {(const char *)r->input, sizeof(float) * c->width};
    uint64_t bytes = 0, start_ns = clock_now_ns();
    for (uint32_t layer = 0; bytes < TRIAL_BYTES; layer = (layer + 1) % c->layer_count) {
        if (!c->layers[layer].has_experts) continue;
        wire_compute request = {.layer = layer, .act = {.kind = ACT_SILU}, .token_count = 1};
        choose_experts(r, &request);
        if (!remote_begin_compute(r->daemon, &request, &input, 1, err) ||
            !remote_end_compute(r->daemon, r->rows, err)) {
            return false;
        }
        for (uint32_t part = 0; part < EXPERT_PARTS; part++) {
            bytes += r->top_k * catalog_extent(c, layer, 0, part).bytes;
        }
    }
    *rate = (double)bytes / clock_seconds_since(start_ns);
    return true;
}

static bool read_top_k(const catalog *c, uint32_t *top_k, error *err) {
    slice architecture = {0};
    char key[256];
    int64_t value = 0;
    gguf_string(gguf_find_key(c->file, "general.architecture"), &architecture);
    snprintf(key, sizeof key, "%.*s.expert_used_count", SLICE_ARGS(architecture));
    gguf_integer(gguf_find_key(c->file, key), 0, &value);
    *top_k = (uint32_t)value;
    return (value >= 1 && value <= MIN(c->expert_count, WIRE_MOST_USES)) ||
           error_set(err, "%s: it has no experts, or no usable %s", gguf_shard_path(c->file, 0), key);
}

static bool prepare_requests(requester *r, uint32_t thread_count, error *err) {
    const catalog *c = r->catalog;
    if (!read_top_k(c, &r->top_k, err)) return false;
    r->input = alloc_array((size_t)(1 + r->top_k) * c->width, sizeof(float), err);
    if (!r->input) return false;
    r->rows = r->input + c->width;
    for (uint32_t i = 0; i < c->width; i++) r->input[i] = (float)(2 * random_fraction(&r->seed) - 1);

    remote_config config = {
        .catalog = c, .may_start = true, .thread_count = thread_count, .timeout_ns = 60 * NS_PER_SECOND};
    r->daemon = remote_open(&config, err);
    if (!r->daemon || !remote_join(r->daemon, err)) return false;
    wire_status status;
    slice path;
    if (!remote_status(r->daemon, &status, &path, err)) return false;
    return status.model.thread_count == thread_count ||
           error_set(err, "both sides need the same threads: pass -t %u", status.model.thread_count);
}

static bool compare(requester *r, thread_pool *readers, region memory, int64_t rounds, error *err) {
    double memory_rate = 0, compute_rate = 0;
    for (int64_t round = 0; round < rounds; round++) {
        tool_let_workers_sleep();
        double rate = ceilings_read_ram(readers, memory);
        memory_rate = MAX(memory_rate, rate);
        tool_let_workers_sleep();
        for (int trial = 0; trial < TRIALS; trial++) {
            if (!measure_compute(r, &rate, err)) return false;
            compute_rate = MAX(compute_rate, rate);
        }
    }
    printf("%u threads, %s, %u random experts a request out of %s, best of %" PRId64 " trials\n",
           thread_pool_size(readers), cpu_level_name(cpu_best_level()), r->top_k,
           size_format(r->catalog->host_bytes).text, rounds * TRIALS);
    printf("memory   %6.1f GB/s\nCOMPUTE  %6.1f GB/s\nratio    %6.1f %%\n", memory_rate / 1e9, compute_rate / 1e9,
           100 * compute_rate / memory_rate);
    if (r->catalog->host_bytes < ROUND_BYTES / 2) log_line("notice: so few experts may be read from the CPU's caches");
    return true;
}

static bool run(const setting *settings, error *err) {
    uint32_t thread_count = settings[THREADS].source ? (uint32_t)settings[THREADS].integer : host_cpu_count();
    gguf *file = gguf_open(settings[MODEL].text, err);
    catalog *c = file ? catalog_create(file, err) : NULL;
    requester r = {.catalog = c};
    region memory = {0};
    bool is_prepared = c && prepare_requests(&r, thread_count, err) && host_check_memory(ROUND_BYTES, err) &&
                       region_map_private(&memory, ROUND_BYTES, err);
    thread_pool *readers = is_prepared ? thread_pool_create(thread_count, err) : NULL;
    int64_t rounds = settings[ROUNDS].source ? settings[ROUNDS].integer : DEFAULT_ROUNDS;
    bool ok = readers && compare(&r, readers, memory, rounds, err);
    thread_pool_destroy(readers);
    region_unmap(&memory);
    remote_close(r.daemon);
    free(r.input);
    catalog_destroy(c);
    gguf_close(file);
    return ok;
}

int main(int argc, char **argv) {
    tool t = {
        .name = "compute_bandwidth",
        .needed_usage = "-m FILE",
        .purpose = "Compares the rate at which expertd's COMPUTE reads experts with the machine's read bandwidth.",
        .flags = {.flags = flags, .count = COUNT_OF(flags)},
        .needed_flag = MODEL,
        .help_flag = HELP,
        .run = run,
    };
    return tool_main(&t, argc, argv);
}
