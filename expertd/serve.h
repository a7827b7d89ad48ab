/* The daemon's life, from loading to a signal. */
#pragma once

#include "service/service.h"

/* Call it before any thread starts. From then on SIGINT and SIGTERM end the process, even while a disk stalls. */
bool handle_stop_signals(error *err);
/* Returns after a signal, a failure, or with `exits_when_idle` once the last client has left. If a stalled disk holds
 * up one of the daemon's threads, it ends the process instead of returning. */
bool serve(const service_config *config, bool exits_when_idle, error *err);
