/* A Llama model of zeros, as narrow as the engine allows, for timing what depends only on the numbers of experts. */
#pragma once

#include "base/base.h"

typedef struct {
    uint32_t layer_count, expert_count, top_k, context;
} blank_shape;

/* Writes it into an empty file, whose weights are left as a hole. */
bool blank_write(int fd, blank_shape shape, error *err);
