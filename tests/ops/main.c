/* The checks of `expert check`, as tests of one back end. Arguments such as 'attention*' pick some by name. */
#include "ops/target.h"

#include <fnmatch.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

enum { MOST_CHECKS = 256, THREADS = 3, OTHER_THREADS = 1 };

static backend *tested, *other_threads;

static void run_check(void **state) {
    if (!tested) tested = open_tested_backend(THREADS);
    if (!tests_a_card && !other_threads) other_threads = open_tested_backend(OTHER_THREADS);
    error detail;
    if (!check_run(*state, tested, other_threads, &detail)) FAIL("%s", detail.message);
}

static size_t add_matches(struct CMUnitTest *tests, size_t count, const char *pattern) {
    for (const check_group *group = check_groups; group->name; group++) {
        if (group->needs_card && !tests_a_card) continue;
        for (const check_case *c = group->cases; c->name; c++) {
            if (fnmatch(pattern, c->name, 0) != 0) continue;
            if (count == MOST_CHECKS) return 0;
            tests[count++] = (struct CMUnitTest){.name = c->name, .test_func = run_check, .initial_state = (void *)c};
        }
    }
    return count;
}

int main(int argc, char **argv) {
    static struct CMUnitTest tests[MOST_CHECKS];
    size_t count = 0;
    for (int i = 1; i < MAX(argc, 2); i++) {
        const char *pattern = i < argc ? argv[i] : "*";
        size_t before = count;
        if ((count = add_matches(tests, count, pattern)) > before) continue;
        fprintf(stderr, "%s names no check, or too many\n", pattern);
        return 2;
    }
    int failure_count = _cmocka_run_group_tests(argv[0], tests, count, NULL, NULL);
    if (tested) tested->destroy(tested);
    if (other_threads) other_threads->destroy(other_threads);
    return failure_count != 0;
}
