/* Compiled once for each TESTED_LEVEL. */
#include "ops/target.h"

const bool tests_a_card = false;

backend *open_tested_backend(uint32_t thread_count) {
    if (cpu_best_level() < TESTED_LEVEL) test_skip("this CPU lacks the instructions");
    error err;
    backend *b = backend_open_heap(TESTED_LEVEL, thread_count, &err);
    CHECK_OK(b, err);
    return b;
}
