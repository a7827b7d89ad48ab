/* From flags to a loaded engine, for every command that takes a model. */
#pragma once

#include "cli/commands/commands.h"
#include "engine/engine.h"

/* False for a value that is no count, `all` or `auto`. */
bool parse_gpu_layers(const setting *layers, choice *out);

/* --load-mode, with the older switches that mean the same. */
typedef struct {
    const setting *unmapping; /* what asks for no `file` pool, or NULL */
    bool locks, reads_directly;
} load_mode;

load_mode load_mode_of(const setting *options);
uint64_t daemon_timeout_ns(const setting *options);
/* A command may adjust the result before session_open. */
engine_config engine_config_of(const setting *options);
/* The same, with a server's pools in the plan. */
engine_config server_engine_config_of(const setting *options);

typedef struct {
    const invocation *call;
    engine_config config; /* once open, model_path is never NULL */
    engine *engine;
    const plan *plan;
} session;

/* Plans, and reads no weight: what is wrong with a request should show before session_load. Close it either way. */
bool session_open(session *s, const invocation *call, engine_config config, error *err);
/* Prints the plan on standard error, and loads if it fits. */
bool session_load(session *s, error *err);
void session_close(session *s);

/* Fails, naming -c, when `what` is longer than a sequence's context. */
bool session_check_room(const session *s, const char *what, uint64_t token_count, error *err);
