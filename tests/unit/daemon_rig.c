#include "unit/daemon_rig.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

void wait_a_moment(uint64_t start_ns) {
    CHECK_LE(clock_now_ns() - start_ns, PATIENCE_NS);
    usleep(2000);
}

void rig_restart(daemon_rig *rig, uint32_t thread_count) {
    char threads[16];
    snprintf(threads, sizeof threads, "%u", thread_count);
    setenv("XDG_STATE_HOME", test_temporary_path("state"), 1);
    rig->pid = fork();
    CHECK(rig->pid >= 0);
    if (!rig->pid) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        const char *more = *rig->flag ? rig->flag : NULL;
        bool is_insecure = !rig->key && !endpoint_is_local(rig->endpoint);
        execl(EXPERTD_PATH, "expertd", "-m", rig->toy.path, "--listen", rig->endpoint, "-t", threads,
              is_insecure ? "--insecure" : more, is_insecure ? more : NULL, NULL);
        _exit(127);
    }
    remote_config config = {.catalog = rig->toy.catalog,
                            .endpoint = rig->endpoint,
                            .timeout_ns = PATIENCE_NS,
                            .is_quiet = true,
                            .key = rig->key};
    error err;
    uint64_t start_ns = clock_now_ns();
    remote *r = remote_open(&config, &err);
    while (!r) {
        CHECK_EQ(waitpid(rig->pid, NULL, WNOHANG), 0);
        wait_a_moment(start_ns);
        r = remote_open(&config, &err);
    }
    CHECK_OK(remote_join(r, &err), err);
    remote_close(r);
}

daemon_rig rig_start_with(toy_experts toy, uint32_t thread_count, const char *flag_format, ...) {
    static int started_count;
    daemon_rig rig = {.toy = toy};
    va_list arguments;
    va_start(arguments, flag_format);
    vsnprintf(rig.flag, sizeof rig.flag, flag_format, arguments);
    va_end(arguments);
    snprintf(rig.endpoint, sizeof rig.endpoint, "shm:%s-%d", test_temporary_path("socket"), started_count++);
    rig_restart(&rig, thread_count);
    return rig;
}

daemon_rig rig_start(uint32_t thread_count) {
    return rig_start_with(toy_experts_create(1), thread_count, "%s", "");
}

void rig_kill(daemon_rig *rig) {
    CHECK_EQ(kill(rig->pid, SIGKILL), 0);
    CHECK_EQ(waitpid(rig->pid, NULL, 0), rig->pid);
}

void check_clean_exit(pid_t pid) {
    int status = -1;
    for (uint64_t start_ns = clock_now_ns(); !waitpid(pid, &status, WNOHANG);) wait_a_moment(start_ns);
    CHECK_EQ(status, 0);
}

void rig_stop(daemon_rig *rig) {
    CHECK_EQ(kill(rig->pid, SIGTERM), 0);
    check_clean_exit(rig->pid);
    toy_experts_destroy(&rig->toy);
}

remote *rig_join(const daemon_rig *rig, uint64_t timeout_ns) {
    error err;
    remote *r = remote_open(
        &(remote_config){
            .catalog = rig->toy.catalog, .endpoint = rig->endpoint, .timeout_ns = timeout_ns, .key = rig->key},
        &err);
    CHECK_OK(r && remote_join(r, &err), err);
    return r;
}

wire_status status_of(remote *r) {
    wire_status status;
    slice path;
    error err;
    CHECK_OK(remote_status(r, &status, &path, &err), err);
    return status;
}

bool fetches_the_files_bytes(remote *r, const toy_experts *toy, uint32_t layer, uint32_t expert, error *err) {
    const expert_layout *layout = &toy->catalog->layers[layer].layout;
    uint8_t *fetched = alloc_zeroed(layout->bytes, err);
    bool ok = fetched && remote_fetch(r, layer, expert, fetched, err);
    for (uint32_t part = 0; ok && part < EXPERT_PARTS; part++) {
        slice written = toy_matrix(toy, layer, expert, part);
        ok = memcmp(fetched + layout->offsets[part], written.data, written.size) == 0 ||
             error_set(err, "part %u of expert %u in layer %u differs from the file", part, expert, layer);
    }
    free(fetched);
    return ok;
}
