/* The list of checks, and the running of one. */
#include "backend/check/cases.h"

#include <stdarg.h>
#include <stdio.h>

#define GROUP_ENTRY(prefix, ...) {.cases = prefix##_checks, __VA_ARGS__},
const check_group check_groups[] = {
    OP_GROUPS(GROUP_ENTRY) /* and those that are not of one file in ops/: */
    {.name = "start-up", .cases = start_up_checks},
    {.name = "pinning", .cases = pinning_checks, .needs_card = true},
    {.name = "graphs", .cases = graph_checks, .needs_card = true},
    {.name = "mailbox", .cases = halting_checks, .needs_card = true},
    {0},
};

__attribute__((noreturn)) static void end_check(checker *ck, check_outcome outcome, const char *problem) {
    const char *context = ck->context.message;
    error_set(&ck->detail, "%s%s%s", context, *context ? ": " : "", problem);
    ck->outcome = outcome;
    longjmp(ck->end, 1);
}

void check_fail(checker *ck, const char *format, ...) {
    error problem;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem.message, sizeof problem.message, format, arguments);
    va_end(arguments);
    end_check(ck, CHECK_DIFFERED, problem.message);
}

void check_call(checker *ck, bool ok, const error *err) {
    if (!ok) end_check(ck, CHECK_DEVICE_FAILED, err->message);
}

void check_context(checker *ck, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(ck->context.message, sizeof ck->context.message, format, arguments);
    va_end(arguments);
}

/* Never inlined, since the long jump might not keep its caller's variables. */
__attribute__((noinline)) static void run_to_end(checker *ck, void (*run)(checker *ck)) {
    if (setjmp(ck->end) == 0) run(ck);
}

check_outcome check_guarded(checker *ck, void (*run)(checker *ck), error *detail) {
    backend *b = ck->b;
    if (!(ck->reference = backend_open_heap(CPU_SCALAR, 1, detail))) return CHECK_DEVICE_FAILED;
    uint32_t fast_paths = b->fast_paths ? *b->fast_paths : 0;
    bool starts_early = b->starts_early && *b->starts_early;
    run_to_end(ck, run);

    /* A failed check may have left work in a queue, and a failure that the next one must not find. */
    for (queue q = 0; ck->outcome != CHECK_PASSED && q < QUEUE_COUNT; q++) b->finish(b, q, &(error){0});
    for (size_t i = 0; i < COUNT_OF(ck->rigs); i++) rig_clear(&ck->rigs[i]);
    if (b->fast_paths) *b->fast_paths = fast_paths;
    if (b->starts_early) *b->starts_early = starts_early;
    ck->reference->destroy(ck->reference);
    *detail = ck->detail;
    return ck->outcome;
}

bool check_run(const check_case *c, backend *b, backend *other_threads, error *detail) {
    checker ck = {.b = b, .other_threads = other_threads};
    bool passed = check_guarded(&ck, c->run, detail) == CHECK_PASSED;
    if (b->is_gpu) b->destroy_graphs(b);
    if (passed && !detail->message[0] && ck.scene_count) {
        error_set(detail, "%u case%s", ck.scene_count, ck.scene_count == 1 ? "" : "s");
    }
    return passed;
}
