/* Kernels and host code that a card would punish must not pass on the emulator. */
#include "cuda/kernel.cuh"
#include "emulator/card/calls.h"
#include "unit/dying.h"

#include <initializer_list>
#include <stdlib.h>

namespace {

backend *b;
op_batch batch;

template <typename... Parameters, typename... Arguments>
void run(void (*kernel)(uint32_t *, Parameters...), launch_shape shape, Arguments... arguments) {
    launch(&batch, "test", kernel, shape, arguments...);
    finish(b, QUEUE_MAIN);
}

void open_backend() {
    error err;
    bool is_absent;
    b = backend_open_cuda(&is_absent, &err);
    CHECK_OK(b, err);
    batch = {b->ops, b->context};
}

void check_is_fault(const char *message, void (*misuse)()) {
    check_dies(message, [=] {
        open_backend();
        misuse();
    });
}

void read_quad(uint32_t *, const uint8_t *at) {
    volatile float x = load_constant<float4>(at).x;
    static_cast<void>(x);
}

void follow_pointer(uint32_t *halt, const uint8_t **at) {
    read_quad(halt, *at);
}

void part_at_barrier(uint32_t *) {
    if (threadIdx.x) sync_block();
}

void part_at_shuffle(uint32_t *) {
    if (threadIdx.x != 3) shuffle_xor<WARP>(1, 1);
}

/* Each thread takes the number of the one across from it. */
void mirror(uint32_t *, uint32_t *out, bool has_barrier) {
    auto &numbers = shared_memory<uint32_t[2 * WARP]>();
    numbers[threadIdx.x] = team_sum<8>(threadIdx.x);
    if (has_barrier) sync_block();
    out[threadIdx.x] = numbers[blockDim.x - 1 - threadIdx.x];
}

bool mirrors(bool has_barrier) {
    auto *out = static_cast<uint32_t *>(pinned(b, sizeof(uint32_t[2 * WARP])));
    run(mirror, {1, 2 * WARP, sizeof(uint32_t[2 * WARP])}, out, has_barrier);
    for (uint32_t i = 0; i < 2 * WARP; i++) {
        if (out[i] != (7 - i / 8) * 64 + 28) return false;
    }
    return true;
}

uint8_t *device_bytes(uint64_t count) {
    return static_cast<uint8_t *>(on_device(b, count));
}

} // namespace

TEST(a_missing_barrier_gives_a_wrong_result) {
    open_backend();
    for (int i = 0; i < 8; i++) CHECK(mirrors(true) && !mirrors(false));
    b->destroy(b);
}

TEST(a_launch_past_a_cards_limits_is_refused) {
    open_backend();
    for (launch_shape shape :
         {launch_shape{{1, 65536}, 1}, launch_shape{1, 1025}, launch_shape{1, 1, (99 << 10) + 1}}) {
        error err;
        launch(&batch, "test", part_at_barrier, shape);
        CHECK(!b->finish(b, QUEUE_MAIN, &err));
    }
    b->destroy(b);
}

TEST(threads_that_never_meet_are_a_fault) {
    check_is_fault("63 threads wait", [] { run(part_at_barrier, {1, 64}); });
    check_is_fault("31 threads wait", [] { run(part_at_shuffle, {1, 64}); });
}

TEST(a_misaligned_load_is_a_fault) {
    check_is_fault("misaligned", [] { run(read_quad, {1, 1}, device_bytes(64) + 4); });
}

TEST(host_memory_that_is_not_pinned_is_a_fault) {
    check_is_fault("host memory that is not pinned", [] {
        run(read_quad, {1, 1}, static_cast<uint8_t *>(malloc(64)));
    });
    check_is_fault("touched host memory that is not pinned", [] {
        auto **at = static_cast<const uint8_t **>(pinned(b, sizeof(uint8_t *)));
        *at = static_cast<uint8_t *>(malloc(64));
        run(follow_pointer, {1, 1}, at);
    });
}

TEST(the_host_cannot_touch_device_memory) {
    check_is_fault("", [] { *static_cast<volatile uint8_t *>(device_bytes(64)) = 1; });
}

TEST(a_kernel_that_starts_early_must_wait_before_it_reads_or_ends) {
    static constexpr auto run_second = [](void (*kernel)(uint32_t *, const uint8_t *)) {
        uint8_t *bytes = device_bytes(64);
        launch(&batch, "test", read_quad, {1, 1}, bytes);
        run(kernel, {1, 2}, bytes);
    };
    check_is_fault("waits once", [] {
        run_second([](uint32_t *halt, const uint8_t *) { static_cast<void>(threadIdx.x && is_halted(halt)); });
    });
    check_is_fault("", [] {
        run_second([](uint32_t *halt, const uint8_t *at) {
            read_quad(halt, at);
            is_halted(halt);
        });
    });
}

#ifdef __SANITIZE_ADDRESS__
TEST(overruns_and_stale_pointers_are_poisoned) {
    check_is_fault("use-after-poison", [] { run(read_quad, {1, 1}, device_bytes(64) + 64); });
    check_is_fault("use-after-poison", [] {
        uint8_t *stale = device_bytes(64);
        b->release(b, stale);
        run(read_quad, {1, 1}, stale);
    });
    check_is_fault("use-after-poison", [] { run(mirror, {1, 2 * WARP, WARP * sizeof(uint32_t)}, nullptr, true); });
}
#endif
