/* ggml's CPU kernels, loaded from a build of llama.cpp, running experts the way its graphs do. Only for benchmarks. */
#pragma once

#include "base/base.h"

/* Request r sends all of the tokens to experts r * top_k and on. Each is down(silu(gate x) * up x). */
typedef struct {
    uint32_t format, width, ffn_width, top_k, request_count, token_count;
    const uint8_t *matrices[3]; /* gate, up and down, each for all the experts */
    const float *inputs;        /* [tokens][width] */
} expert_requests;

typedef struct their_library their_library;
typedef struct their_graph their_graph;

/* `folder` holds libggml-cpu.so. */
their_library *their_library_open(const char *folder, uint32_t thread_count, error *err);
void their_library_close(their_library *l);

/* Borrows the matrices. With `repacks`, it computes on a copy in ggml's own layout, if the format has one. */
their_graph *their_graph_create(const their_library *l, const expert_requests *r, bool repacks, error *err);
void their_graph_destroy(their_graph *g);
bool their_graph_run(their_graph *g, error *err);
/* The last request's results, as [tokens][top_k][width]. */
const float *their_graph_results(const their_graph *g);
