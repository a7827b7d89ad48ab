/* The daemon's life, from loading to a signal. */
#pragma once

#include "service/service.h"

/* Call it before any thread starts. From then on SIGINT and SIGTERM end the process, even while a disk stalls. */
bool await_stop_signals(error *err);
/* Returns after a signal, a failure, or with `exits_when_idle` the last client. Where a stalled disk holds one of its
 * threads, it ends the process itself. */
bool serve(const service_config *config, bool exits_when_idle, error *err);
