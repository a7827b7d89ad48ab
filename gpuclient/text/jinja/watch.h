/* Tells whether a template printed the strings that it was given. A watched string's bytes get an origin of their own,
 * which follows them through every filter, and its characters are counted as they come in and as they go out. Private
 * to this module. */
#pragma once

#include "text/jinja/text.h"

/* Sorts `watches`, and borrows them. The other calls do nothing where there are none. */
void watcher_start(machine *m, jinja_watch *watches, size_t count);
/* False unless `string` is watched. Otherwise `out` gets it as text, and its characters are still to be printed. */
bool watcher_take(machine *m, const json_t *string, text *out);
/* Counts `t` as printed. */
void watcher_credit(machine *m, text t);
/* The watch with the lowest label whose string was not printed whole, or NULL. */
const jinja_watch *watcher_first_lost(const machine *m, const jinja_output *out);
