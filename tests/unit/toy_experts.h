/* A GGUF of random experts and nothing else, for the tests of the wire and the daemon. Layer 0 is dense, and the others
 * differ in their formats and sizes. */
#pragma once

#include "catalog/catalog.h"

#include <limits.h>

enum { TOY_LAYERS = 3, TOY_EXPERTS = 6, TOY_WIDTH = 256 };

typedef struct {
    char path[PATH_MAX];
    gguf *file;
    catalog *catalog;
    buffer tensors[TOY_LAYERS][EXPERT_PARTS]; /* as they were written: [experts][rows][columns] */
} toy_experts;

toy_experts toy_experts_create(uint64_t seed);
/* The same model with a shard for each layer. `path` is the last. */
toy_experts toy_experts_create_split(uint64_t seed);
void toy_experts_destroy(toy_experts *toy);

/* One matrix of an expert, found without the catalog. */
slice toy_matrix(const toy_experts *toy, uint32_t layer, uint32_t expert, uint32_t part);

/* The experts of this layer have biases. */
enum { TOY_BIASED_LAYER = 2 };
float toy_bias(uint32_t expert, uint32_t part, uint32_t row);
/* Any kind, with or without a limit. */
act_fn toy_activation(uint64_t choice);
