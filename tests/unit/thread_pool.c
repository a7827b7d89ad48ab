#include "support/check.h"

#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

enum { MOST_TASKS = 100 };

/* Plain memory, so that ThreadSanitizer checks the pool's ordering too. */
typedef struct {
    uint32_t amount, *totals;
} addition;

static void add_task(const void *argument, uint32_t index) {
    const addition *a = argument;
    a->totals[index] += a->amount;
}

TEST(each_task_runs_once_and_has_finished_on_return) {
    for (uint32_t threads = 1; threads <= 8; threads *= 2) {
        error err;
        thread_pool *p = thread_pool_create(threads, &err);
        CHECK_OK(p, err);
        CHECK_EQ(thread_pool_size(p), threads);
        uint64_t seed = threads;
        for (uint32_t run = 1; run <= 5000; run++) {
            uint32_t totals[MOST_TASKS] = {0}, count = random_next(&seed) % (run % 2 ? 4 : MOST_TASKS);
            test_context("%u threads, run %u", threads, run);
            thread_pool_run(p, add_task, &(addition){run, totals}, count);
            for (uint32_t i = 0; i < MOST_TASKS; i++) CHECK(totals[i] == (i < count ? run : 0));
        }
        thread_pool_destroy(p);
    }
}

typedef struct {
    uint32_t count;
    atomic_uint arrived, met;
} meeting;

static void meet_task(const void *argument, uint32_t index) {
    (void)index;
    meeting *m = (meeting *)argument;
    m->arrived++;
    for (uint64_t start_ns = clock_now_ns(); m->arrived < m->count && clock_seconds_since(start_ns) < 20;) usleep(100);
    m->met += m->arrived == m->count;
}

TEST(every_thread_takes_part_even_after_sleeping) {
    error err;
    thread_pool *p = thread_pool_create(4, &err);
    CHECK_OK(p, err);
    for (int round = 0; round < 3; round++) {
        meeting m = {thread_pool_size(p)};
        thread_pool_run(p, meet_task, &m, m.count);
        CHECK_EQ(m.met, m.count);
        usleep(120000); /* longer than a worker spins */
    }
    thread_pool_destroy(p);
}

typedef struct {
    meeting all;
    cpu_set_t allowed, first;
    atomic_uint pinned_count;
} crowding;

static void crowd_task(const void *argument, uint32_t index) {
    crowding *c = (crowding *)argument;
    cpu_set_t own;
    sched_getaffinity(0, sizeof own, &own);
    c->pinned_count += !CPU_EQUAL(&own, &c->allowed);
    meet_task(&c->all, index);
    sched_setaffinity(0, sizeof c->first, &c->first);
    sched_setaffinity(0, sizeof own, &own);
}

TEST(threads_that_were_crowded_onto_one_core_are_left_unpinned) {
    error err;
    thread_pool *p = thread_pool_create(2, &err);
    CHECK_OK(p, err);
    crowding c = {{2}};
    CHECK_EQ(sched_getaffinity(0, sizeof c.allowed, &c.allowed), 0);
    CPU_SET(sched_getcpu(), &c.first);
    for (int run = 0; run < 200; run++) {
        c.all.arrived = 0;
        thread_pool_run(p, crowd_task, &c, 2);
    }
    CHECK_EQ(c.all.met, 400);
    CHECK_EQ(c.pinned_count, 0);
    thread_pool_destroy(p);
}
