/* What several commands print. */
#pragma once

#include "engine/engine.h"
#include "text/chat/chat.h"

#include <jansson.h>
#include <stdio.h>

/* The object of `logits --stats`, which `bench --json` has too. */
json_t *json_of_stats(const engine_stats *stats);
/* Prints `value` and releases it. A NULL is taken for an allocation that failed. */
bool json_print(json_t *value, FILE *out, error *err);

/* With no cache: 1 where the CPU reads the daemon's memory in place, since nothing can miss, and otherwise 0. */
double stats_hit_rate(const engine_stats *stats);
/* A line for a person on how the experts were served; none for a dense model. */
void stats_print_experts(const engine_stats *stats, FILE *out);
