/* A real expertd on toy experts, in the test's own folder. It is killed if the test program ends first. */
#pragma once

#include "experts/daemons/remote.h"
#include "support/check.h"
#include "unit/toy_experts.h"

#include <sys/types.h>

#define PATIENCE_NS (60 * NS_PER_SECOND)

typedef struct {
    toy_experts toy;
    char endpoint[128];
    char flag[64]; /* one more for the daemon, or empty */
    pid_t pid;
    const shared_key *key; /* for its clients */
} daemon_rig;

/* Returns once the daemon has loaded. */
daemon_rig rig_start(uint32_t thread_count);
/* Takes over the toy. */
daemon_rig rig_start_with(toy_experts toy, uint32_t thread_count, const char *flag_format, ...) PRINTF_LIKE(3);
/* Another daemon on the same endpoint, after rig_kill. */
void rig_restart(daemon_rig *rig, uint32_t thread_count);
void rig_kill(daemon_rig *rig);
/* Ends the daemon with SIGTERM, and checks that it leaves with status 0, which a sanitizer's report would change. */
void rig_stop(daemon_rig *rig);

/* A client that has joined. */
remote *rig_join(const daemon_rig *rig, uint64_t timeout_ns);
wire_status status_of(remote *r);
/* Fetches an expert, and compares it with what was written to the file. Any thread may call it. */
bool fetches_the_files_bytes(remote *r, const toy_experts *toy, uint32_t layer, uint32_t expert, error *err);
/* Waits for a child, or with -1 for any, and checks for status 0. */
void check_clean_exit(pid_t pid);
/* One turn of waiting for something that must come. */
void wait_a_moment(uint64_t start_ns);
