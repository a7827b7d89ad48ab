/* Linked with the AVX-512 kernels as built on simde_avx512.c, which take the place of the library's. */
#include "ops/target.h"

const bool tests_a_card = false;

backend *open_tested_backend(uint32_t thread_count) {
    if (cpu_best_level() < CPU_AVX2) test_skip("simulating AVX-512 needs AVX2");
    error err;
    backend *b = backend_open_heap(CPU_AVX512, thread_count, &err);
    CHECK_OK(b, err);
    return b;
}
