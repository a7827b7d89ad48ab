/* The start-up checks, on the emulator. */
#include "backend/backend.h"
#include "ref/ref.h"
#include "support/check.h"

#include <stdlib.h>

#define ALL_FORMATS UINT64_MAX
#define ONLY(format) ((uint64_t)1 << (format))
#define TENSOR_PATHS (FAST_EXPERTS | FAST_ATTENTION | FAST_SPLITS)

/* The emulator reads its settings when a back end opens. */
static backend *open_with(const char *variable, const char *value) {
    error err;
    bool is_absent;
    setenv(variable, value, 1);
    backend *b = backend_open_cuda(&is_absent, &err);
    unsetenv(variable);
    CHECK_OK(b, err);
    return b;
}

static uint64_t held_bytes(backend *b) {
    uint64_t free_bytes, held;
    b->measure_memory(b, &free_bytes, &held);
    return held;
}

TEST(sound_kernels_pass_and_leave_nothing_allocated) {
    error err;
    backend *b = open_with("EMULATOR_SEED", "1");
    uint64_t before = held_bytes(b);
    CHECK_OK(backend_check_kernels(b, ALL_FORMATS, &err), err);
    CHECK_EQ(*b->fast_paths, TENSOR_PATHS | FAST_DELTANET);
    CHECK(backend_check_mailbox(b));
    CHECK_EQ(held_bytes(b), before);
    b->destroy(b);
}

TEST(the_cpu_passes_and_has_no_mailbox) {
    error err;
    backend *b = backend_open_cpu(1, &err);
    CHECK_OK(b && backend_check_kernels(b, ALL_FORMATS, &err), err);
    CHECK(!backend_check_mailbox(b));
    b->destroy(b);
}

TEST(a_wrong_intrinsic_is_caught_by_kernel_and_format) {
    error err;
    backend *b = open_with("EMULATOR_FAULT", "dp4a");
    CHECK(!backend_check_kernels(b, ONLY(FORMAT_F32) | ONLY(FORMAT_Q4_K), &err));
    CHECK_CONTAINS(err.message, "the multiply kernel");
    CHECK_CONTAINS(err.message, "Q4_K");
    b->destroy(b);
}

TEST(a_wrong_fragment_layout_leaves_the_plain_paths) {
    error err;
    backend *b = open_with("EMULATOR_FAULT", "mma");
    CHECK_OK(backend_check_kernels(b, ONLY(FORMAT_Q4_K), &err), err);
    CHECK_EQ(*b->fast_paths, FAST_DELTANET);
    b->destroy(b);
}

TEST(cards_without_tensor_cores_take_the_plain_paths) {
    static const struct {
        const char *name;
        int generation;
        bool has_tensor_cores;
    } cards[] = {{"NVIDIA GeForce GTX 1080", 61},       {"NVIDIA TITAN V", 70},
                 {"NVIDIA GeForce GTX 1660 SUPER", 75}, {"NVIDIA GeForce MX450", 75},
                 {"NVIDIA GeForce RTX 2060", 75, true}, {"NVIDIA GeForce RTX 5090", 120, true}};
    for (size_t i = 0; i < COUNT_OF(cards); i++) {
        test_context("%s", cards[i].name);
        uint32_t paths = backend_cuda_fast_paths(cards[i].generation, cards[i].name);
        CHECK_EQ(paths, FAST_DELTANET | (cards[i].has_tensor_cores ? TENSOR_PATHS : 0));
    }
}

/* A check that compared nothing would pass an op that does nothing. */
static void do_nothing(void) {}

TEST(every_op_is_missed_when_it_does_nothing) {
#define OP(name)                                                                                                       \
    { #name, offsetof(ops, name) }
    static const struct {
        const char *name;
        size_t offset;
    } entries[] = {OP(look_up),       OP(norm),         OP(add_norm),    OP(multiply),  OP(gate),
                   OP(attention),     OP(deltanet),     OP(route),       OP(dispatch),  OP(guess),
                   OP(copy_experts),  OP(expert_ffn),   OP(merge),       OP(soft_cap),  OP(select),
                   OP(choose_blocks), OP(norm_streams), OP(mix_streams), OP(add_ngrams)};
    _Static_assert(COUNT_OF(entries) + 1 == sizeof(ops) / sizeof(void *), "every op but await_reply");
    error err;
    backend *b = backend_open_cpu(1, &err);
    CHECK_OK(b, err);
    for (size_t i = 0; i < COUNT_OF(entries); i++) {
        ops broken = ref_ops;
        void (*nothing)(void) = do_nothing;
        memcpy((char *)&broken + entries[i].offset, &nothing, sizeof nothing);
        b->ops = &broken;
        test_context("%s", entries[i].name);
        CHECK(!backend_check_kernels(b, ONLY(FORMAT_Q8_0), &err));
        CHECK(strncmp(err.message + strlen("the "), entries[i].name, strlen(entries[i].name)) == 0);
    }
    b->destroy(b);
}

TEST(a_card_too_full_for_the_check_says_so) {
    error err;
    backend *b = open_with("EMULATOR_VRAM_BYTES", "5300K");
    CHECK(!backend_check_kernels(b, ALL_FORMATS, &err));
    CHECK_CONTAINS(err.message, "out of memory");
    b->destroy(b);
}

TEST(a_dead_mailbox_fails_the_check) {
    backend *b = open_with("EMULATOR_MAILBOX", "dead");
    CHECK(!backend_check_mailbox(b));
    b->destroy(b);
}

TEST(one_late_reply_does_not_condemn_the_mailbox) {
    backend *b = open_with("EMULATOR_MAILBOX", "flaky");
    for (int i = 0; i < 20; i++) CHECK(backend_check_mailbox(b));
    b->destroy(b);
}
