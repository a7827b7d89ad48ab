/* Preloaded into the programs under test, so that a long busy wait leaves its core to the other tests.
 *
 * A program spins for up to 50 ms on its peer, and Linux hands a yielded core only to threads of the same session. So
 * beside an emulated or sanitized client, a daemon would take as much time as the client. A short wait stays a spin. */
#include <sched.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Two yields that are further apart than LONGEST_TURN_NS had work between them. */
enum { LONGEST_TURN_NS = 50000, LONGEST_SPIN_NS = 100000, NAP_NS = 200000 };

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int sched_yield(void) {
    static _Thread_local int64_t wait_start_ns, last_return_ns;
    int64_t call_ns = now_ns();
    if (call_ns - last_return_ns > LONGEST_TURN_NS) wait_start_ns = call_ns;
    /* Unlike nanosleep(), a bare system call is no point of cancellation. */
    if (call_ns - wait_start_ns < LONGEST_SPIN_NS) {
        syscall(SYS_sched_yield);
    } else {
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = NAP_NS}, NULL);
    }
    last_return_ns = now_ns();
    return 0;
}
