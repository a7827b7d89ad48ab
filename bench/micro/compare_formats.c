/* Times the kernels behind the daemon's COMPUTE against ggml's, in every block format, on the very same bytes. The
 * sides take turns and each keeps its best trial, so that other load on the machine favours neither. */
#include "cpu/cpu.h"
#include "ggml/ggml.h"
#include "ref/ref.h"
#include "tool/tool.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

enum { GGML, THREADS, TOKENS, SIZE, ROUNDS, FORMAT, AVX2, HELP };
/* A Qwen3.6 layer. */
enum { WIDTH = 2048, FFN_WIDTH = 512, TOP_K = 8, MOST_TOKENS = 64, MOST_ROWS = TOP_K * MOST_TOKENS };
enum { OURS, PLAIN, REPACKED, SIDES };

/* ggml rounds activations in steps of 256 values for some formats, and twice on the way through an expert. */
#define MOST_DISTANCE 0.05

static const flag flags[] = {
    [GGML] = {"--ggml", FLAG_TEXT, "DIR",
              .help = "Holds the libggml-cpu.so of a llama.cpp that was built for this CPU"},
    [THREADS] = {"-t --threads", FLAG_INTEGER, "N", .help = "For both sides (default: one a core)", .least = 1,
                 .most = 1024},
    [TOKENS] = {"-n --tokens", FLAG_INTEGER, "N", .help = "For each expert (default: 1)", .least = 1,
                .most = MOST_TOKENS},
    [SIZE] = {"--size", FLAG_INTEGER, "MIB", .help = "Of the experts that a trial reads (default: 256)", .least = 1,
              .most = 1024},
    [ROUNDS] = {"-r --rounds", FLAG_INTEGER, "N", .help = "Trials a side (default: 10)", .least = 1, .most = 10000},
    [FORMAT] = {"--format", FLAG_TEXT, "NAME", .help = "Only this one"},
    [AVX2] = {"--avx2", FLAG_SWITCH, .help = "Keep our side from using AVX-512"},
    [HELP] = {"-h --help", FLAG_SWITCH, .help = "Print this"},
};

typedef struct {
    const setting *settings;
    uint32_t thread_count;
    cpu_context *cpu;
    their_library *library;
    activation in, inner;
    float *rows;
} bench;

static uint32_t integer_or(const bench *b, int which, uint32_t otherwise) {
    return b->settings[which].source ? (uint32_t)b->settings[which].integer : otherwise;
}

static uint64_t matrix_bytes(uint32_t format) {
    return block_format_bytes(format, (uint64_t)WIDTH * FFN_WIDTH);
}

static void run_ours(const bench *b, const expert_requests *r) {
    uint32_t format = r->format, job_count = TOP_K, row_tokens[MOST_ROWS];
    expert_layout layout = {
        .width = WIDTH,
        .ffn_width = FFN_WIDTH,
        .formats = {format, format, format},
        .offsets = {0, r->matrices[1] - r->matrices[0], r->matrices[2] - r->matrices[0]},
    };
    for (uint32_t row = 0; row < TOP_K * r->token_count; row++) row_tokens[row] = row % r->token_count;
    op_batch batch = {.ops = cpu_context_ops(b->cpu), .context = b->cpu, .token_count = r->token_count};
    for (uint32_t first = 0; first < r->request_count * TOP_K; first += TOP_K) {
        expert_job jobs[TOP_K];
        for (uint32_t j = 0; j < TOP_K; j++) {
            jobs[j] = (expert_job){
                .weights = r->matrices[0] + (first + j) * matrix_bytes(format),
                .first_row = j * r->token_count,
                .row_count = r->token_count,
            };
        }
        cpu_pack(&batch, b->in);
        batch.ops->expert_ffn(&batch, &(expert_ffn_args){
                                          .layout = &layout,
                                          .act = {.kind = ACT_SILU},
                                          .jobs = jobs,
                                          .job_count = &job_count,
                                          .most_jobs = TOP_K,
                                          .most_rows = r->token_count,
                                          .row_tokens = row_tokens,
                                          .in = b->in,
                                          .inner = b->inner,
                                          .rows = b->rows,
                                      });
    }
}

/* Our rows are ordered by expert, and ggml's by token. */
static bool check_results(const bench *b, const expert_requests *r, const float *their_rows, error *err) {
    double squared_error = 0, size = 0;
    for (size_t use = 0; use < (size_t)TOP_K * r->token_count; use++) {
        const float *ours = b->rows + (use % TOP_K * r->token_count + use / TOP_K) * WIDTH;
        const float *theirs = their_rows + use * WIDTH;
        for (size_t i = 0; i < WIDTH; i++) {
            squared_error += pow(ours[i] - theirs[i], 2);
            size += pow(theirs[i], 2);
        }
    }
    double distance = sqrt(squared_error / size);
    return distance <= MOST_DISTANCE || error_set(err, "our results are %.2g away from ggml's", distance);
}

/* One thread is timed by its CPU time, which leaves out what other processes take. */
static double seconds_now(const bench *b) {
    struct timespec now;
    clock_gettime(b->thread_count == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / NS_PER_SECOND;
}

static bool time_sides(const bench *b, const expert_requests *r, double *best_seconds, error *err) {
    their_graph *graphs[SIDES] = {0};
    graphs[PLAIN] = their_graph_create(b->library, r, false, err);
    if (!graphs[PLAIN]) return false;
    graphs[REPACKED] = their_graph_create(b->library, r, true, err);
    bool ok = graphs[REPACKED] != NULL;
    for (uint32_t trial = 0; ok && trial < SIDES * integer_or(b, ROUNDS, 10); trial++) {
        uint32_t side = trial % SIDES;
        if (b->thread_count > 1) tool_let_workers_sleep();
        double start = seconds_now(b);
        if (side == OURS) {
            run_ours(b, r);
        } else {
            ok = their_graph_run(graphs[side], err);
        }
        best_seconds[side] = fmin(best_seconds[side], seconds_now(b) - start);
    }
    for (int side = PLAIN; side < SIDES; side++) {
        ok = ok && check_results(b, r, their_graph_results(graphs[side]), err);
        their_graph_destroy(graphs[side]);
    }
    return ok;
}

static bool compare_format(const bench *b, uint32_t format, bool *is_slower, error *err) {
    uint64_t request_bytes = (uint64_t)EXPERT_PARTS * TOP_K * matrix_bytes(format), seed = format;
    expert_requests r = {
        .format = format,
        .width = WIDTH,
        .ffn_width = FFN_WIDTH,
        .top_k = TOP_K,
        .request_count = DIVIDE_UP(integer_or(b, SIZE, 256) * MIB, request_bytes),
        .token_count = integer_or(b, TOKENS, 1),
        .inputs = b->in.values,
    };
    region weights = {0};
    uint64_t bytes = r.request_count * request_bytes, distinct_count = 7;
    if (!region_map_private(&weights, bytes, err)) return false;
    /* A few random matrices are repeated, since drawing all the weights would take longer than the trials. */
    uint64_t distinct_bytes = distinct_count * matrix_bytes(format);
    ref_randomise(format, weights.data, distinct_count * WIDTH * FFN_WIDTH, 0.03f, &seed);
    for (uint64_t at = distinct_bytes; at < bytes; at += distinct_bytes) {
        memcpy(weights.data + at, weights.data, MIN(distinct_bytes, bytes - at));
    }
    for (int part = 0; part < EXPERT_PARTS; part++) r.matrices[part] = weights.data + part * (bytes / EXPERT_PARTS);

    double best[SIDES] = {INFINITY, INFINITY, INFINITY};
    bool ok = time_sides(b, &r, best, err) || error_prefix(err, "%s", block_format_find(format)->name);
    region_unmap(&weights);
    if (!ok) return false;
    double theirs = fmin(best[PLAIN], best[REPACKED]), gigabytes = (double)bytes / 1e9;
    printf("| %s | %.2f | %.2f | %.2f |\n", block_format_find(format)->name, gigabytes / best[OURS], gigabytes / theirs,
           theirs / best[OURS]);
    fflush(stdout);
    *is_slower |= best[OURS] > theirs;
    return true;
}

static bool is_chosen(const setting *settings, uint32_t format) {
    return ref_supports(format) &&
           (!settings[FORMAT].source || strcasecmp(settings[FORMAT].text, block_format_find(format)->name) == 0);
}

static activation take_activation(arena *a, uint32_t row_count, uint32_t width) {
    activation rows = {.width = width};
    rows.values = arena_take(a, row_count, sizeof(float) * width);
    rows.packed = arena_take(a, row_count, packed_bytes(width));
    return rows;
}

static void lay_out(bench *b, arena *a) {
    b->in = take_activation(a, MOST_TOKENS, WIDTH);
    b->inner = take_activation(a, MOST_ROWS, FFN_WIDTH);
    b->rows = arena_take(a, MOST_ROWS, sizeof(float[WIDTH]));
}

static bool run(const setting *settings, error *err) {
    uint32_t first = 0;
    while (first < FORMAT_ID_LIMIT && !is_chosen(settings, first)) first++;
    if (first == FORMAT_ID_LIMIT) return error_set(err, "--format: %s has no kernels", settings[FORMAT].text);

    bench b = {.settings = settings};
    b.thread_count = integer_or(&b, THREADS, host_cpu_count());
    cpu_level level = settings[AVX2].integer ? MIN(cpu_best_level(), CPU_AVX2) : cpu_best_level();
    arena measured = {0};
    lay_out(&b, &measured);
    region memory = {0};
    bool is_slower = false;
    b.library = their_library_open(settings[GGML].text, b.thread_count, err);
    if (!b.library) return false;
    b.cpu = cpu_context_create(level, b.thread_count, err);
    bool ok = b.cpu && region_map_private(&memory, measured.peak_bytes, err);
    if (ok) {
        lay_out(&b, &(arena){.base = memory.data});
        ref_randomise(FORMAT_F32, (uint8_t *)b.in.values, (uint64_t)MOST_TOKENS * WIDTH, 1.0f, &(uint64_t){1});
        printf("%s, -t %u, -n %u, GB of experts a second, best of %u\n\n| Format | expertd | ggml | Ratio "
               "|\n|---|---|---|---|\n",
               cpu_level_name(level), b.thread_count, integer_or(&b, TOKENS, 1), integer_or(&b, ROUNDS, 10));
    }
    for (uint32_t format = first; ok && format < FORMAT_ID_LIMIT; format++) {
        if (is_chosen(settings, format)) ok = compare_format(&b, format, &is_slower, err);
    }
    region_unmap(&memory);
    cpu_context_destroy(b.cpu);
    their_library_close(b.library);
    return ok && (!is_slower || error_set(err, "a format is slower than in ggml"));
}

int main(int argc, char **argv) {
    tool t = {
        .name = "compare_formats",
        .needed_usage = "--ggml DIR",
        .purpose =
            "Compares the speed of COMPUTE's kernels with ggml's, which may repack the weights, in every format.",
        .flags = {.flags = flags, .count = COUNT_OF(flags)},
        .needed_flag = GGML,
        .help_flag = HELP,
        .run = run,
    };
    return tool_main(&t, argc, argv);
}
