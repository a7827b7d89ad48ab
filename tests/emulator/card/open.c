/* The back end of test_ops_emulated, and of test_ops_cuda on a real card where there is one. */
#include "ops/target.h"

const bool tests_a_card = true;

backend *open_tested_backend(uint32_t thread_count) {
    (void)thread_count;
    error err;
    bool is_absent;
    backend *b = backend_open_cuda(&is_absent, &err);
    if (!b && is_absent) test_skip(err.message);
    CHECK_OK(b, err);
    return b;
}
