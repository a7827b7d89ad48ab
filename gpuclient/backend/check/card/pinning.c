/* Kernels that read the host's memory. */
#include "backend/check/cases.h"
#include "ops/scratch.h"

/* As a copied miss does, from the middle of a daemon's memfd and across a huge page's end. */
static void a_kernel_reads_shared_pages_that_are_pinned_in_place(checker *ck) {
    const size_t offset = MIB + PAGE_BYTES, bytes = MIB;
    rig *r = rig_open(ck);
    const uint8_t *seen = rig_pin_shared(r, offset + bytes);
    uint8_t *expert = r->shared.data + offset, *slot = rig_zeros(r, bytes);
    dispatch_state *state = rig_pinned(r, sizeof *state);
    state->copy_counts[COPIES_DEMANDED] = 1;
    state->copies[COPIES_DEMANDED][0] = (expert_copy){.from = seen + offset, .to = slot};
    for (int round = 0; round < 2; round++) {
        rig_fill_randomly(r, expert, bytes);
        r->b->ops->copy_experts(
            &r->batch, &(copy_experts_args){
                           .on = QUEUE_COPY, .state = state, .list = COPIES_DEMANDED, .bytes = bytes, .layer = 0});
        r->b->order(r->b, QUEUE_MAIN, QUEUE_COPY);
        if (memcmp(rig_download(r, slot, bytes), expert, bytes) != 0) {
            check_fail(ck, "the card sees other bytes in pinned shared memory than the host wrote");
        }
    }
}

/* The lengths end before, at and after the ends of the kernel's pieces. A word lies untouched after each copy. */
static void small_copies_go_to_the_card_and_back(checker *ck) {
    enum { WORDS = 6000 };
    static const uint32_t lengths[MOST_SMALL_COPIES] = {1, 1023, 0, 1024, 5, 2049, 129, 1025};
    rig *r = rig_open(ck);
    const size_t bytes = sizeof(uint32_t) * WORDS;
    uint32_t *sent = rig_pinned(r, bytes), *returned = rig_pinned(r, bytes), *device = rig_zeros(r, bytes);
    uint32_t *expected = memset(rig_host(r, bytes), 0, bytes);
    rig_fill_randomly(r, sent, bytes);
    small_copies there = {0}, back = {0};
    for (size_t i = 0, at = 0; i < COUNT_OF(lengths); at += lengths[i++] + 1) {
        small_copies_add(&there, device + at, sent + at, sizeof(uint32_t) * lengths[i]);
        memcpy(expected + at, sent + at, sizeof(uint32_t) * lengths[i]);
    }
    small_copies_add(&back, returned, device, bytes);
    r->b->copy_small(r->b, &there);
    r->b->copy_small(r->b, &back);
    rig_finish(r, QUEUE_MAIN);
    REQUIRE(ck, memcmp(returned, expected, bytes) == 0);
}

/* A product that is too large for one slice, and for the reference. Token t is 1 in column t and 0 elsewhere, so it
 * picks that column of the weights. */
static void a_prompt_crosses_slices_of_weights_in_host_memory(checker *ck) {
    const size_t tokens = MOST_STEP_TOKENS + 1, columns = 4096, rows = 2051;
    rig *r = rig_open(ck);
    float *weights = rig_pinned(r, sizeof(float) * rows * columns), *bias = rig_pinned(r, sizeof(float) * rows);
    for (size_t row = 0; row < rows; row++) {
        for (size_t t = 0; t < tokens; t++) weights[row * columns + t] = (float)(row * tokens + t);
        bias[row] = (float)row;
    }
    activation in = {.values = rig_zeros(r, sizeof(float) * tokens * columns), .width = columns};
    for (size_t t = 0; t < tokens; t++) rig_copy(r, in.values + t * columns + t, &(float){1}, sizeof(float));

    product p = {.weights = {.data = (uint8_t *)weights,
                             .format = FORMAT_F32,
                             .columns = columns,
                             .rows = rows,
                             .is_on_host = true},
                 .bias = bias,
                 .out = rig_pinned(r, sizeof(float) * tokens * rows)};
    r->batch.token_count = tokens;
    r->batch.is_prefill = true;
    REQUIRE(ck, rows > link_slice_rows(&p.weights));
    RUN(r, multiply, &(multiply_args){.products = &p, .count = 1, .in = in});

    for (size_t t = 0; t < tokens; t++) {
        for (size_t row = 0; row < rows; row++) {
            float found = p.out[t * rows + row], wanted = (float)(row * tokens + t + row);
            if (found != wanted) check_fail(ck, "row %zu of token %zu is %.9g, and not %.9g", row, t, found, wanted);
        }
    }
}

const check_case pinning_checks[] = {
    NAMED(a_kernel_reads_shared_pages_that_are_pinned_in_place),
    NAMED(small_copies_go_to_the_card_and_back),
    NAMED(a_prompt_crosses_slices_of_weights_in_host_memory),
    {0},
};
