/* What a daemon with --ram takes of the machine, and what it makes of a file that changes. */
#include "support/gguf_writer.h"
#include "unit/daemon_rig.h"
#include "unit/link_pair.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXPERTS = 160, WIDTH = 2048, FFN_WIDTH = 512 };

/* 270 MiB of zeros, in the page cache and not yet on the disk, as after a download. */
static toy_experts write_large_model(void) {
    static const char *const names[] = {"blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight",
                                        "blk.0.ffn_down_exps.weight"};
    gguf_writer w = {0};
    writer_add_string(&w, "general.architecture", "toy");
    writer_add_u32(&w, "toy.block_count", 1);
    writer_add_u32(&w, "toy.embedding_length", WIDTH);
    writer_add_u32(&w, "toy.expert_count", EXPERTS);
    void *zeros = calloc(EXPERTS, block_format_bytes(FORMAT_Q4_0, (uint64_t)WIDTH * FFN_WIDTH));
    for (int part = 0; part < EXPERT_PARTS; part++) {
        uint64_t columns = part == EXPERT_DOWN ? FFN_WIDTH : WIDTH;
        writer_add_tensor(&w, names[part], FORMAT_Q4_0, (uint64_t[]){columns, WIDTH + FFN_WIDTH - columns, EXPERTS},
                          zeros);
    }
    free(zeros);
    buffer bytes = writer_finish(&w);
    toy_experts toy = {0};
    snprintf(toy.path, sizeof toy.path, "%s", write_temporary_file("large.gguf", bytes.data, bytes.size));
    buffer_free(&bytes);
    error err;
    toy.file = gguf_open(toy.path, &err);
    CHECK_OK(toy.file, err);
    toy.catalog = catalog_create(toy.file, &err);
    CHECK_OK(toy.catalog, err);
    return toy;
}

static uint64_t cached_bytes(const gguf *file) {
    uint64_t bytes = gguf_measure_shard(file, 0).file_bytes, page_count = DIVIDE_UP(bytes, PAGE_BYTES), cached = 0;
    void *mapped = mmap(NULL, bytes, PROT_READ, MAP_SHARED, gguf_shard_fd(file, 0), 0);
    unsigned char *pages = malloc(page_count);
    CHECK_EQ(mincore(mapped, bytes, pages), 0);
    for (uint64_t i = 0; i < page_count; i++) cached += pages[i] & 1;
    free(pages);
    munmap(mapped, bytes);
    return cached * PAGE_BYTES;
}

static uint64_t memory_bytes(pid_t pid, const char *field) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    buffer status = {0};
    error err;
    CHECK_OK(buffer_read_file(&status, path, MIB, &err), err);
    uint64_t kib = strtoull(strstr(status.data, field) + strlen(field), NULL, 10);
    buffer_free(&status);
    return kib * KIB;
}

/* The largest requests, until each of the connection's buffers has been used, and then whole experts. */
static void use_experts(remote *r, const catalog *c, uint32_t first, uint32_t count) {
    static wire_weighted_use uses[EXPERTS];
    uint32_t token_count = wire_most_sum_tokens(c);
    for (uint32_t i = 0; i < count; i++) uses[i] = (wire_weighted_use){.expert = first + i, .token = i, .weight = 1};
    float *rows = calloc(token_count, sizeof(float[WIDTH]));
    error err;
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < CHANNEL_DEPTH; i++) {
            CHECK_OK(remote_begin_sums(r, 0, (act_fn){.kind = ACT_SILU}, uses, count, rows, token_count, &err), err);
        }
        for (int i = 0; i < CHANNEL_DEPTH; i++) CHECK_OK(remote_end_sums(r, rows, &err), err);
    }
    for (uint32_t i = 0; i < count; i++) CHECK_OK(remote_fetch(r, 0, first + i, (uint8_t *)rows, &err), err);
    free(rows);
}

/* Clients in turn, each with an idle second connection, go through all the experts. */
static void check_half_the_ram(const char *prefix) {
    enum { CLIENTS = 4 };
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    test_skip("a sanitizer's own memory would be counted");
#endif
    struct statfs system;
    CHECK_EQ(statfs(test_temporary_path(""), &system), 0);
    if (system.f_type == TMPFS_MAGIC) test_skip("the temporary folder is in RAM");
    daemon_rig rig = {.toy = write_large_model()};
    uint64_t ram_bytes = rig.toy.catalog->host_bytes / 2;
    CHECK_GT(cached_bytes(rig.toy.file), ram_bytes);
    snprintf(rig.flag, sizeof rig.flag, "--ram=%" PRIu64, ram_bytes);
    free_endpoint(rig.endpoint, sizeof rig.endpoint, prefix);
    rig_restart(&rig, 2);
    uint64_t fresh_bytes = memory_bytes(rig.pid, "VmRSS:");
    CHECK_GT(fresh_bytes, ram_bytes);

    for (uint32_t i = 0; i < CLIENTS; i++) {
        remote *idle = rig_join(&rig, PATIENCE_NS), *r = rig_join(&rig, PATIENCE_NS);
        use_experts(r, rig.toy.catalog, i * EXPERTS / CLIENTS, EXPERTS / CLIENTS);
        if (i == CLIENTS - 1) CHECK_GT(status_of(r).disk_bytes + 1, rig.toy.catalog->host_bytes);
        remote_close(r);
        remote_close(idle);
        for (uint64_t start_ns = clock_now_ns(); memory_bytes(rig.pid, "VmRSS:") > fresh_bytes + 8 * MIB;) {
            wait_a_moment(start_ns);
        }
    }
    CHECK_LE(memory_bytes(rig.pid, "VmHWM:"), ram_bytes + 64 * MIB);
    CHECK_LE(cached_bytes(rig.toy.file), 4 * MIB); /* the header's folio, and the fingerprint's pages */
    rig_stop(&rig);
}

TEST(half_the_ram_takes_half_the_memory_and_no_page_cache_over_shm) {
    check_half_the_ram("shm:");
}

TEST(half_the_ram_takes_half_the_memory_and_no_page_cache_over_tcp) {
    check_half_the_ram("tcp://127.0.0.1");
}

/* A read that is asked for before the daemon has noticed is refused, and one afterwards finds it gone. */
static void check_change_ends_the_daemon(bool truncates, bool reads) {
    toy_experts toy = toy_experts_create(1);
    daemon_rig rig = rig_start_with(toy, 1, "--ram=%" PRIu64, toy.catalog->host_bytes / 2);
    remote *r = rig_join(&rig, PATIENCE_NS);
    error err;
    CHECK_OK(fetches_the_files_bytes(r, &toy, 2, 0, &err), err);
    CHECK_EQ(truncates ? truncate(toy.path, 100000) : utimensat(AT_FDCWD, toy.path, (struct timespec[2]){0}, 0), 0);
    if (reads) {
        CHECK(!fetches_the_files_bytes(r, &toy, 2, 5, &err));
        if (!strstr(err.message, "connection was closed")) CHECK_CONTAINS(err.message, ": toy-1.gguf has changed");
    }
    int status = 0;
    for (uint64_t start_ns = clock_now_ns(); !waitpid(rig.pid, &status, WNOHANG);) wait_a_moment(start_ns);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 1);
    remote_close(r);
    toy_experts_destroy(&toy);
}

TEST(a_file_that_changes_ends_the_daemon_and_never_gives_other_weights) {
    check_change_ends_the_daemon(true, true);
    check_change_ends_the_daemon(false, true);
    check_change_ends_the_daemon(true, false);
}
