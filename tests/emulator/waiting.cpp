/* The device's clock, and a kernel that polls a flag while host threads run beside it. */
#include "emulator/internal.h"

#include <sched.h>

using namespace emulator;

namespace {

/* The clock runs slow, so that a busy test machine does not make a sound mailbox miss its deadline. */
constexpr uint64_t SLOWDOWN = 40, DEAF_POLL_NS = 10 * NS_PER_MS;

uint64_t skipped_ns;
bool is_polling, is_deaf;

/* Every second, third and fourth wait in turn. Never two running, so that it passes the start-up check; and never by
 * the streams' random order, which follows the host's timing, so that a test can count on its halts. */
bool is_flaky_wait_late() {
    static uint32_t wait_count;
    uint32_t turn = ++wait_count % 9;
    return turn == 2 || turn == 5 || turn == 0;
}

} // namespace

void emulator::reset_wait() {
    is_polling = false;
}

uint64_t emulator::read_clock_ns() {
    return clock_now_ns() / SLOWDOWN + skipped_ns;
}

uint32_t emulator::poll_flag(const uint32_t *at) {
    if (is_polling) {
        sched_yield();
    } else {
        check_access(at, sizeof *at, false, GLOBAL_START);
        is_deaf = settings.mailbox == mailbox_health::DEAD ||
                  (settings.mailbox == mailbox_health::FLAKY && is_flaky_wait_late());
        is_polling = true;
    }
    if (!is_deaf) return __atomic_load_n(at, __ATOMIC_ACQUIRE);
    skipped_ns += DEAF_POLL_NS;
    return 0;
}
