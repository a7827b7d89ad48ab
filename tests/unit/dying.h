/* For what must end a process. */
#pragma once

#include "support/check.h"

#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* An empty message stands for any death. */
template <typename Misuse> void check_dies(const char *message, Misuse misuse) {
    const char *path = test_temporary_path("log");
    fflush(nullptr);
    pid_t child = fork();
    if (child == 0) {
        const rlimit no_core = {};
        if (setrlimit(RLIMIT_CORE, &no_core) || !freopen(path, "w", stderr)) _exit(0);
        setbuf(stderr, nullptr);
        signal(SIGSEGV, SIG_DFL); /* or cmocka would go on to the next test */
        misuse();
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status != 0);
    error err;
    buffer log = {};
    CHECK_OK(buffer_read_file(&log, path, MIB, &err), err);
    CHECK_CONTAINS(log.data ? log.data : "", message);
    buffer_free(&log);
}
