/* The emulator's settings and streams. Tests that lean on one of them prove nothing unless it works. */
#include "emulator/card/calls.h"
#include "ops/target.h"

#include <jansson.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* The context, cuBLAS's workspace and the tickets. */
#define OVERHEAD_BYTES (5 * MIB + 32 * KIB)

static backend *open_with(const char *variable, const char *value) {
    setenv(variable, value, 1);
    backend *b = open_tested_backend(0);
    unsetenv(variable);
    return b;
}

/* This test is first, since the counts and the context's cost belong to the process. */
TEST(the_report_counts_what_a_process_did) {
    const char *path = test_temporary_path("report.json");
    pid_t child = fork();
    if (child == 0) {
        setenv("EMULATOR_REPORT", path, 1);
        backend *b = open_tested_backend(0);
        float *host = pinned(b, 1000), *device = on_device(b, MIB);
        b->begin_capture(b);
        b->copy(b, QUEUE_MAIN, device, host, 1000);
        b->copy(b, QUEUE_COPY, device + 1000, host, 100);
        b->copy_small(b, &(small_copies){.count = 1, .items = {{.to = device, .from = host, .bytes = 20}}});
        b->ops->soft_cap(&(op_batch){b->ops, b->context, 1},
                         &(soft_cap_args){.logits = device, .vocabulary = 1, .cap = 1.0f});
        backend_graph *graph = end_capture(b);
        for (int i = 0; i < 3; i++) b->launch(b, graph);
        b->copy(b, QUEUE_MAIN, host, device, 1000);
        b->release(b, on_device(b, MIB));
        uint64_t free_bytes, held_bytes;
        b->measure_memory(b, &free_bytes, &held_bytes);
        b->destroy(b);
        exit(held_bytes != OVERHEAD_BYTES + MIB);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);

    json_t *report = json_load_file(path, 0, NULL);
    json_t *expected =
        json_pack("{sb sI si si si si si si si si si si si si}", "initialised", 1, "peak_device_bytes",
                  (json_int_t)(OVERHEAD_BYTES + 2 * MIB), "late_allocations", 1, "graphs", 1, "graph_launches", 3,
                  "kernel_launches", 2, "kernels_run", 6, "early_starts", 3, "host_waits", 4 + QUEUE_COUNT,
                  "link_bytes", 3360, "main_uploads", 3, "main_downloads", 1, "graph_input_bytes", 60, "forks", 3);
    CHECK(json_equal(report, expected));
    json_decref(report);
    json_decref(expected);
}

TEST(no_device_is_an_absence) {
    error err;
    bool is_absent = false;
    setenv("EMULATOR_NO_DEVICE", "1", 1);
    backend *b = backend_open_cuda(&is_absent, &err);
    unsetenv("EMULATOR_NO_DEVICE");
    CHECK(!b && is_absent);
}

TEST(a_full_card_is_no_absence) {
    error err;
    bool is_absent = true;
    setenv("EMULATOR_VRAM_BYTES", "2M", 1);
    backend *b = backend_open_cuda(&is_absent, &err);
    unsetenv("EMULATOR_VRAM_BYTES");
    CHECK(!b && !is_absent);
    CHECK_CONTAINS(err.message, "out of memory");
}

TEST(memory_ends_at_the_cap_unless_it_spills) {
    for (int spills = 0; spills <= 1; spills++) {
        error err;
        setenv("EMULATOR_SPILLS", spills ? "1" : "0", 1);
        backend *b = open_with("EMULATOR_VRAM_BYTES", "8M");
        unsetenv("EMULATOR_SPILLS");
        uint64_t free_bytes, held_bytes;
        b->measure_memory(b, &free_bytes, &held_bytes);
        CHECK_EQ(free_bytes, 8 * MIB - OVERHEAD_BYTES);
        on_device(b, free_bytes);
        CHECK_EQ(b->allocate(b, 1, &err) != NULL, spills);
        b->measure_memory(b, &free_bytes, &held_bytes);
        CHECK_EQ(free_bytes, 0);
        b->destroy(b);
    }
}

TEST(pinning_ends_at_its_limit_and_takes_read_only_pages) {
    backend *b = open_with("EMULATOR_PIN_LIMIT_BYTES", "8K");
    uint8_t *pages = mmap(NULL, 3 * PAGE_BYTES, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(!b->pin(b, pages, 3 * PAGE_BYTES));
    CHECK(b->pin(b, pages, PAGE_BYTES));
    CHECK(b->pin(b, pages + PAGE_BYTES, PAGE_BYTES));
    CHECK(!b->pin(b, pages + 2 * PAGE_BYTES, PAGE_BYTES));
    finish(b, QUEUE_MAIN);

    error err;
    b->copy(b, QUEUE_MAIN, on_device(b, 2 * PAGE_BYTES), pages, 2 * PAGE_BYTES); /* across two pinned ranges */
    CHECK(!b->finish(b, QUEUE_MAIN, &err));
    b->destroy(b);
    munmap(pages, 3 * PAGE_BYTES);
}

TEST(a_copy_reads_its_source_late) {
    backend *b = open_tested_backend(0);
    uint32_t *host = pinned(b, 2 * sizeof *host);
    b->copy(b, QUEUE_FILL, host + 1, host, sizeof *host);
    host[0] = 9;
    while (!b->is_idle(b, QUEUE_FILL)) CHECK_EQ(host[1], 0);
    CHECK_EQ(host[1], 9);
    b->destroy(b);
}

/* A bit for each of 64 races: whether the copy on QUEUE_COPY came first. */
static uint64_t race(const char *seed, bool is_ordered) {
    backend *b = open_with("EMULATOR_SEED", seed);
    uint64_t *words = pinned(b, 3 * sizeof *words), outcomes = 0;
    for (int i = 0; i < 64; i++) {
        words[0] = 1, words[1] = 0;
        b->copy(b, QUEUE_COPY, words + 1, words, sizeof *words);
        if (is_ordered) b->order(b, QUEUE_MAIN, QUEUE_COPY);
        transfer(b, words + 2, words + 1, sizeof *words);
        finish(b, QUEUE_COPY);
        outcomes |= words[2] << i;
    }
    b->destroy(b);
    return outcomes;
}

TEST(unordered_queues_race_by_the_seed) {
    uint64_t outcomes = race("1", false);
    CHECK(outcomes != 0 && outcomes != UINT64_MAX);
    CHECK(race("1", false) == outcomes);
    CHECK(race("2", false) != outcomes);
    CHECK(race("1", true) == UINT64_MAX);
}

static int count_halts(const char *health) {
    backend *b = open_with("EMULATOR_MAILBOX", health);
    dispatch_state *state = pinned(b, sizeof *state);
    mailbox *box = pinned(b, sizeof *box);
    op_batch batch = {b->ops, b->context, 1, .halt = pinned(b, sizeof(uint32_t))};
    box->reply = state->awaited = 1;
    int halts = 0;
    for (int i = 0; i < 100; i++, *batch.halt = 0) {
        b->ops->await_reply(&batch, &(await_reply_args){.state = state, .box = box, .layer = 0});
        finish(b, QUEUE_MAIN);
        halts += *batch.halt != 0;
    }
    b->destroy(b);
    return halts;
}

TEST(a_bad_mailbox_hides_replies) {
    CHECK_EQ(count_halts(""), 0);
    CHECK_EQ(count_halts("dead"), 100);
    CHECK_GT(count_halts("flaky"), 10);
    CHECK_LE(count_halts("flaky"), 50);
}
