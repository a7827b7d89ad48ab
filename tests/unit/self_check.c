/* The start-up check, and the harness that it shares with `expert check`, on the emulator. */
#include "backend/check/check.h"
#include "backend/profile/profile.h"
#include "ref/ref.h"
#include "support/check.h"

#include <stdlib.h>

#define ALL_FORMATS UINT64_MAX
#define ONLY(format) ((uint64_t)1 << (format))
#define TENSOR_PATHS (FAST_PRODUCTS | FAST_ATTENTION | FAST_SPLITS)

static const op_needs every_op = {.op_mask = EVERY_OP,
                                  .head_widths = WIDTH_BIT(32),
                                  .sparse_head_widths = WIDTH_BIT(32),
                                  .state_widths = WIDTH_BIT(32),
                                  .index_widths = WIDTH_BIT(32),
                                  .key_format = FORMAT_F16,
                                  .value_format = FORMAT_F16};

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
    CHECK_OK(backend_check_kernels(b, &every_op, ALL_FORMATS, &err), err);
    CHECK_EQ(*b->fast_paths, TENSOR_PATHS | FAST_DELTANET);
    CHECK(backend_check_mailbox(b));
    CHECK_EQ(held_bytes(b), before);
    b->destroy(b);
}

TEST(the_cpu_passes_and_has_no_mailbox) {
    error err;
    backend *b = backend_open_cpu(1, &err);
    CHECK_OK(b && backend_check_kernels(b, &every_op, ALL_FORMATS, &err), err);
    CHECK(!backend_check_mailbox(b));
    b->destroy(b);
}

TEST(a_wrong_intrinsic_is_caught_by_kernel_and_format) {
    error err;
    backend *b = open_with("EMULATOR_FAULT", "dp4a");
    CHECK(!backend_check_kernels(b, &every_op, ONLY(FORMAT_F32) | ONLY(FORMAT_Q4_K), &err));
    CHECK_CONTAINS(err.message, "the multiply kernel");
    CHECK_CONTAINS(err.message, "Q4_K");
    b->destroy(b);
}

TEST(a_wrong_fragment_layout_leaves_the_plain_paths) {
    error err;
    backend *b = open_with("EMULATOR_FAULT", "mma");
    CHECK_OK(backend_check_kernels(b, &every_op, ONLY(FORMAT_Q4_K), &err), err);
    CHECK_EQ(*b->fast_paths, FAST_DELTANET);
    b->destroy(b);
}

static bool run_named(const char *name, backend *b, error *detail) {
    for (const check_group *group = check_groups; group->name; group++) {
        for (const check_case *c = group->cases; c->name; c++) {
            if (strcmp(c->name, name) == 0) return check_run(c, b, NULL, detail);
        }
    }
    FAIL("there is no check %s", name);
}

TEST(a_fast_kernel_that_would_fall_back_fails_the_start_up_checks) {
    error detail;
    backend *b = open_with("EMULATOR_FAULT", "mma");
    uint64_t before = held_bytes(b);
    CHECK(!run_named("the_start_up_checks_pass", b, &detail));
    CHECK_CONTAINS(detail.message, "the tensor-core multiply kernel");
    CHECK_EQ(*b->fast_paths, TENSOR_PATHS | FAST_DELTANET);
    CHECK_EQ(held_bytes(b), before);
    CHECK_OK(run_named("deltanet_gates_by_a_sigmoid", b, &detail), detail);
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

TEST(an_op_that_does_nothing_is_missed_just_when_the_model_has_it) {
#define ENTRY(name) {#name, offsetof(ops, name)},
    static const struct {
        const char *name;
        size_t offset;
    } entries[] = {EACH_OP(ENTRY)};
    error err;
    backend *b = backend_open_cpu(1, &err);
    CHECK_OK(b, err);
    for (size_t i = 0; i < COUNT_OF(entries); i++) {
        if (entries[i].offset == offsetof(ops, await_reply)) continue; /* on the host it does nothing anyway */
        ops broken = ref_ops;
        void (*nothing)(void) = do_nothing;
        memcpy((char *)&broken + entries[i].offset, &nothing, sizeof nothing);
        b->ops = &broken;
        test_context("%s", entries[i].name);
        CHECK(!backend_check_kernels(b, &every_op, ONLY(FORMAT_Q8_0), &err));
        CHECK(strncmp(err.message + strlen("the "), entries[i].name, strlen(entries[i].name)) == 0);

        /* Every model has norm, and the ops of experts come together. */
        const uint64_t of_experts = OP_BIT(route) | OP_BIT(dispatch) | OP_BIT(predict) | OP_BIT(copy_experts) |
                                    OP_BIT(expert_ffn) | OP_BIT(merge);
        uint64_t bit = (uint64_t)1 << entries[i].offset / sizeof(void *);
        if (bit == OP_BIT(norm)) continue;
        op_needs others = every_op;
        others.op_mask &= ~(bit & of_experts ? of_experts : bit);
        CHECK_OK(backend_check_kernels(b, &others, ONLY(FORMAT_Q8_0), &err), err);
    }
    b->destroy(b);
}

/* Each of these is right but for the shapes that it names. */
static void attend_but_not_to_wide_heads(const op_batch *batch, const attention_args *a) {
    if (batch->is_prefill || a->layer->head_width != 256) ref_attention(batch, a);
}

static void attend_but_not_to_coarse_values(const op_batch *batch, const attention_args *a) {
    if (a->layer->kv.value_format != FORMAT_Q4_0) ref_attention(batch, a);
}

static void recur_but_not_in_wide_heads(const op_batch *batch, const deltanet_args *a) {
    if (a->layer->head_width != MOST_STATE_WIDTH) ref_deltanet(batch, a);
}

static void run_experts_of_one_tile(const op_batch *batch, const expert_ffn_args *a) {
    if (a->layout->width <= 256) ref_ops.expert_ffn(batch, a);
}

TEST(the_checks_take_the_models_own_shapes) {
    error err;
    backend *b = backend_open_cpu(1, &err);
    CHECK_OK(b, err);
    ops broken[] = {ref_ops, ref_ops, ref_ops, ref_ops};
    op_needs models[] = {every_op, every_op, every_op, every_op};
    broken[0].attention = attend_but_not_to_wide_heads;
    models[0].head_widths |= WIDTH_BIT(256);
    broken[1].attention = attend_but_not_to_coarse_values;
    models[1].value_format = FORMAT_Q4_0;
    broken[2].deltanet = recur_but_not_in_wide_heads;
    models[2].state_widths = WIDTH_BIT(MOST_STATE_WIDTH);
    broken[3].expert_ffn = run_experts_of_one_tile;
    for (size_t i = 0; i < COUNT_OF(broken); i++) {
        test_context("fault %zu", i);
        b->ops = &broken[i];
        CHECK(i == 3 || backend_check_kernels(b, &every_op, ONLY(FORMAT_Q8_0), &err));
        CHECK(!backend_check_kernels(b, &models[i], ONLY(FORMAT_Q8_0), &err));
    }
    b->destroy(b);
}

TEST(timings_skip_what_their_time_or_the_card_has_no_room_for) {
    error err;
    backend *b = open_with("EMULATOR_VRAM_BYTES", "128M");
    uint64_t before = held_bytes(b);
    timings all;
    CHECK_OK(timings_measure(&all, b, &(ceilings){.device_rate = 1e9, .link_rate = 1e8}, 4 * NS_PER_SECOND, &err), err);
    CHECK(all.kernel_count == 12 && !all.kernels[0].batches[0].skipped && all.kernels[0].batches[0].ns > 0);
    for (const kernel_times *kernel = all.kernels; kernel < all.kernels + all.kernel_count; kernel++) {
        test_context("%s", kernel->name);
        CHECK_GT(kernel->batch_count, 2);
        for (uint32_t i = 0; i < kernel->batch_count; i++) CHECK_GT(kernel->batches[i].floor_ns, 0);
        if (strcmp(kernel->name, "logits") == 0) CHECK(kernel->batches[0].skipped); /* larger than this card */
    }
    CHECK(all.kernels[0].batches[TIMED_BATCHES - 1].skipped); /* no machine emulates a prompt in that time */
    CHECK_EQ(held_bytes(b), before);
    b->destroy(b);
}

TEST(a_card_too_full_for_the_check_says_so) {
    error err;
    backend *b = open_with("EMULATOR_VRAM_BYTES", "5170K");
    CHECK(!backend_check_kernels(b, &every_op, ALL_FORMATS, &err));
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
