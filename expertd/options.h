/* The daemon's command line. */
#pragma once

#include "flags/flags.h"
#include "service/service.h"

/* Indices into the flag table, and into its settings. */
enum {
    MODEL,
    HEAD_FILE,
    LISTEN,
    KEY_FILE,
    INSECURE,
    NEW_KEY,
    ALLOW_USER,
    THREADS,
    RAM,
    LAYERS,
    MLOCK,
    DIRECT_IO,
    EXIT_WHEN_IDLE,
    SHARD_FDS,
    GENERATE,
    HELP,
    VERSION,
    OPTION_COUNT
};

extern const flag_table daemon_flags;

/* Adds a line to `complaints` for each value or combination that cannot be obeyed. */
void options_check(const setting *settings, buffer *complaints);

/* ---- These take settings that have passed options_check. */

store_config options_store_config(const setting *settings, const catalog *c);
/* Looks up the users of --allow-user. */
bool options_guests(const setting *settings, uid_t guests[SERVICE_MOST_GUESTS], error *err);
